/* What translated PTX runs on. A register holds its bits in 64, whatever its type. */

#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef unsigned __int128 u128;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define AS(type, bits) (((union { u64 whole; type part; }){.whole = (bits)}).part)
#define BITS(type, word, value) ((u64)((union { type part; word whole; }){.part = (value)}).whole)

enum space { GENERIC, GLOBAL, SHARED };
enum shuffle { IDX, UP, DOWN, BFLY };

/* Of the running thread. */
extern u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid, dynamic_smem_size;
extern u8 *shared_memory;

/* The host's address for an access, which must be aligned and inside what the kernel may touch. */
void *reach(enum space space, u64 address, u64 size);
void trap(void);
void leave(void);
/* Waits for the block. Gives the number of threads whose flag is set, and in the high half of all. */
u64 barrier(int flag);
/* These wait for the lanes of `mask`. A shuffle gives its source's validity in the high half. */
u32 ballot(u32 mask, int flag);
u64 shuffle(enum shuffle mode, u32 mask, u32 value, u32 lane, u32 bounds);
u64 to_integer(f64 value, int bits, int is_signed, int is_wide);
u32 permute(u32 low, u32 high, u32 selector);
u64 extract(u64 value, u32 start, u32 length, int bits, int is_signed);
u64 insert(u64 field, u64 value, u32 start, u32 length, int bits);
u64 reverse(u64 value, int bits);

static inline f32 flushed(f32 x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
