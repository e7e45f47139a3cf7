/* Runs a grid, block after block. Each thread is a coroutine, which runs until it must wait.

   Threads take their turns in a random order, and shared memory starts as poison, so a missing
   barrier gives a wrong result. */

#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

enum { WARP = 32, MOST_THREADS = 1024, STACK = 128 << 10, MOST_SHARED = 256 << 10 };
enum { ILLEGAL_ADDRESS = 700, TIMEOUT = 702, MISALIGNED = 716, LAUNCH_FAILED = 719 };
enum state { READY, AT_BARRIER, IN_WARP, DONE };

struct thread {
    ucontext_t context;
    enum state state;
    u32 mask, value, seen[WARP], present;
    u64 count;
};

struct launch {
    void (*entry)(u8 **);
    u8 **parameters;
    u64 grid[3], block[3], shared_bytes, dynamic_bytes;
    /* The start and the end of each piece of memory that it may touch, in rising order. */
    u64 (*ranges)[2], range_count;
};

u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid, dynamic_smem_size;
static u8 shared[MOST_SHARED] __attribute__((aligned(1024))), stacks[MOST_THREADS][STACK];
u8 *shared_memory = shared;
char problem[200];

static struct thread threads[MOST_THREADS], *running;
static struct launch *current;
static ucontext_t scheduler;
static int status;
static unsigned seed;

static void wait_as(enum state state) {
    running->state = state;
    swapcontext(&running->context, &scheduler);
}

static void fail(int code, const char *what, u64 address, u64 size) {
    snprintf(problem, sizeof problem, "%s: %lu bytes at %#lx, by thread %u of block %u", what, size,
             address, tid[0], ctaid[0]);
    status = code;
    leave();
}

void leave(void) { wait_as(DONE); }

void trap(void) { fail(LAUNCH_FAILED, "a trap", 0, 0); }

static int is_inside(u64 address, u64 size, u64 start, u64 length) {
    return address >= start && size <= length && address - start <= length - size;
}

static int is_allocated(u64 address, u64 size) {
    u64 low = 0, high = current->range_count;
    while (low < high) {
        u64 middle = (low + high) / 2, *range = current->ranges[middle];
        if (is_inside(address, size, range[0], range[1] - range[0])) return 1;
        if (address < range[0]) high = middle;
        else low = middle + 1;
    }
    return 0;
}

void *reach(enum space space, u64 address, u64 size) {
    if (space == SHARED) address = (u32)address + (u64)shared;
    int is_shared = space != GLOBAL && is_inside(address, size, (u64)shared, current->shared_bytes);
    int is_local = space == GENERIC && is_inside(address, size, (u64)stacks[running - threads], STACK);
    if (!is_shared && !is_local && (space == SHARED || !is_allocated(address, size)))
        fail(ILLEGAL_ADDRESS, "in no allocation", address, size);
    if (address % size) fail(MISALIGNED, "misaligned", address, size);
    return (void *)address;
}

u64 barrier(int flag) {
    running->value = flag;
    wait_as(AT_BARRIER);
    return running->count;
}

static void meet(u32 mask, u32 value) {
    if (!(mask >> laneid & 1)) fail(LAUNCH_FAILED, "a lane is not in its own mask", mask, 0);
    running->mask = mask, running->value = value;
    wait_as(IN_WARP);
}

u32 ballot(u32 mask, int flag) {
    u32 votes = 0;
    meet(mask, flag);
    for (int lane = 0; lane < WARP; lane++)
        if (running->present >> lane & 1) votes |= running->seen[lane] << lane;
    return votes;
}

u64 shuffle(enum shuffle mode, u32 mask, u32 value, u32 lane, u32 bounds) {
    int own = laneid, step = lane & 31, segment = bounds >> 8 & 31;
    int least = own & segment, most = least | (bounds & 31 & ~segment);
    int source = mode == UP     ? own - step
                 : mode == DOWN ? own + step
                 : mode == BFLY ? own ^ step
                                : least | (step & ~segment);
    u64 is_valid = mode == UP ? source >= most : source <= most;
    meet(mask, value);
    source = is_valid ? source : own;
    return is_valid << 32 | (running->present >> source & 1 ? running->seen[source] : ~0u);
}

/* Lets a thread's group go on, if all of it that has not ended is there. */
static int release_warp(int number, int count) {
    struct thread *warp = threads + number / WARP * WARP;
    u32 mask = threads[number].mask, present = 0;
    for (int lane = 0; lane < WARP && warp + lane < threads + count; lane++) {
        if (!(mask >> lane & 1) || warp[lane].state == DONE) continue;
        if (warp[lane].state != IN_WARP || warp[lane].mask != mask) return 0;
        present |= 1u << lane;
    }
    for (int lane = 0; lane < WARP; lane++) {
        if (!(present >> lane & 1)) continue;
        warp[lane].state = READY, warp[lane].present = present;
        for (int other = 0; other < WARP; other++) warp[lane].seen[other] = warp[other].value;
    }
    return 1;
}

/* Says whether any thread can go on. */
static int release(int count) {
    int released = 0, waiting = 0, ended = 0, flags = 0;
    for (int number = 0; number < count; number++) {
        struct thread *thread = threads + number;
        if (thread->state == IN_WARP) released |= release_warp(number, count);
        ended += thread->state == DONE;
        if (thread->state == AT_BARRIER) waiting++, flags += thread->value;
    }
    if (released || ended == count) return released;
    if (waiting + ended < count) {
        snprintf(problem, sizeof problem, "the threads of block %u wait for each other", ctaid[0]);
        status = TIMEOUT;
        return 0;
    }
    for (struct thread *thread = threads; thread < threads + count; thread++)
        if (thread->state == AT_BARRIER)
            thread->state = READY, thread->count = (u64)waiting << 32 | flags;
    return 1;
}

static void start(void) {
    current->entry(current->parameters);
    leave();
}

static void unravel(u64 number, const u32 *sizes, u32 *index) {
    for (int axis = 0; axis < 3; axis++) index[axis] = number % sizes[axis], number /= sizes[axis];
}

static void run_block(int count) {
    int order[MOST_THREADS];
    memset(shared, 0xFF, current->shared_bytes);
    for (int number = 0; number < count; number++) {
        ucontext_t *context = &threads[number].context;
        if (!context->uc_stack.ss_sp) getcontext(context);
        context->uc_stack = (stack_t){.ss_sp = stacks[number], .ss_size = STACK};
        makecontext(context, start, 0);
        threads[number].state = READY;
        int other = rand_r(&seed) % (number + 1);
        order[number] = other == number ? number : order[other], order[other] = number;
    }
    do {
        for (int turn = 0; turn < count && !status; turn++) {
            running = threads + order[turn], laneid = order[turn] % WARP;
            unravel(order[turn], ntid, tid);
            if (running->state == READY) swapcontext(&scheduler, &running->context);
        }
    } while (!status && release(count));
}

int run(struct launch *launch) {
    current = launch, status = 0, dynamic_smem_size = launch->dynamic_bytes;
    for (int axis = 0; axis < 3; axis++)
        nctaid[axis] = launch->grid[axis], ntid[axis] = launch->block[axis];
    /* From the last to the first, since nothing may rely on their order. */
    for (u64 block = (u64)nctaid[0] * nctaid[1] * nctaid[2]; block-- && !status;) {
        unravel(block, nctaid, ctaid);
        run_block(ntid[0] * ntid[1] * ntid[2]);
    }
    return status;
}

/* It saturates. What NaN gives depends on whether either side has 64 bits. */
u64 to_integer(f64 value, int bits, int is_signed, int is_wide) {
    f64 limit = ldexp(1, bits - is_signed);
    if (isnan(value)) return is_wide ? 1ull << (bits - 1) : 0;
    if (value >= limit) return ~0ull >> (64 - bits + is_signed);
    if (!is_signed) return value > 0 ? (u64)value : 0;
    return (s64)fmax(value, -limit);
}

u32 permute(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int byte = 0; byte < 4; byte++, selector >>= 4) {
        u8 chosen = ((u64)high << 32 | low) >> 8 * (selector & 7);
        result |= (u32)(selector & 8 ? (u8)((s8)chosen >> 7) : chosen) << 8 * byte;
    }
    return result;
}

u64 extract(u64 value, u32 start, u32 length, int bits, int is_signed) {
    start &= 255, length &= 255;
    u32 last = start + length - 1 < (u32)bits ? start + length - 1 : (u32)bits - 1;
    u64 result = 0, sign = is_signed && length && value >> last & 1;
    for (u32 bit = 0; bit < (u32)bits; bit++)
        result |= (bit < length && start + bit < (u32)bits ? value >> (start + bit) & 1 : sign) << bit;
    return result;
}

u64 insert(u64 field, u64 value, u32 start, u32 length, int bits) {
    for (u32 bit = 0, at = start & 255; bit < (length & 255) && at < (u32)bits; bit++, at++)
        value = (value & ~(1ull << at)) | (field >> bit & 1) << at;
    return value;
}

u64 reverse(u64 value, int bits) {
    u64 result = 0;
    for (int bit = 0; bit < bits; bit++) result = result << 1 | (value >> bit & 1);
    return result;
}
