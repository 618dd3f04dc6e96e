// The GPU kernel's own source, run on the CPU one thread after another.

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define __global__
static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static void atomicAdd(float* sum, float value) { *sum += value; }
static void atomicMin(unsigned* word, unsigned value) {
    if (value < *word) *word = value;
}

#include "formats.h"
#include "rules.h"
#include "region.h"

#include "kernel.cu"

struct Arguments {
    Region region;
    i64 chunk;
    u32* diverged;
    float* distances;
};

// Copies a launch's arguments, and says which of the center's bytes it touches.
extern "C" Arguments* hold(void** given, i64* found) {
    auto held = new Arguments{*(Region*)given[0], *(i64*)given[1], *(u32**)given[2],
                              *(float**)given[3]};
    found[0] = held->region.center, found[1] = held->region.begin, found[2] = held->region.end;
    return held;
}

// As CuPy's -ftz=true has it.
struct FlushingSubnormals {
#ifdef __x86_64__
    unsigned before = _mm_getcsr();
    FlushingSubnormals() { _mm_setcsr(before | 0x8040); }
    ~FlushingSubnormals() { _mm_setcsr(before); }
#endif
};

extern "C" void launch(unsigned blocks, unsigned threads, Arguments* held) {
    FlushingSubnormals flushing;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
            update_kernel(held->region, held->chunk, held->diverged, held->distances);
        }
    }
    delete held;
}
