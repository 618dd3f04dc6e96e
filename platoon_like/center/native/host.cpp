// The CPU loops, the stripe locks and the atomics, as a C library. __init__.py binds it.

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "formats.h"
#include "rules.h"
#include "region.h"

// The loops are built for each kind of CPU, and the loader picks one.
#if defined(__x86_64__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

constexpr int BLOCK = 256;

// One running sum of floats would not vectorise, so each place in a block has its own.
struct Sums {
    alignas(64) float distances[BLOCK];
    u32 diverged;
};

template <class U>
INLINE void update_block(const ArraysOf<U>& at, i64 start, int count, const Params& k, u32 counter,
                         Sums& sums) {
    u32 diverged = 0;
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
        update_at<U>(at, start + i, k, counter++, diverged, sums.distances[i]);
    }
    sums.diverged |= diverged;
}

// Updates a whole block and returns true, if there is a way that is quicker than the usual.
template <class U>
INLINE bool update_block_quickly(const ArraysOf<U>&, i64, const Params&, u32, Sums&) {
    return false;
}

#ifdef __x86_64__
#include "x86.h"
#endif

template <class U>
INLINE Tally loop(ArraysOf<U> at, i64 n, Params k, u32 counter) {
    Sums sums = {};
    for (i64 start = 0; start < n; start += BLOCK, counter += BLOCK) {
        int count = n - start < BLOCK ? int(n - start) : BLOCK;
        if (count == BLOCK && update_block_quickly<U>(at, start, k, counter, sums)) continue;
        update_block<U>(at, start, count, k, counter, sums);
    }
    Tally tally = {sums.diverged, 0};
    for (int i = 0; U::GUARD == REPORT_AND_SKIP && i < BLOCK; ++i) tally.distance += sums.distances[i];
    return tally;
}

FOR_EACH_CPU static int update_on_cpu(const Region& s, float& distance) {
    return update_region(s, distance);
}

#include "locks.h"
#include "walk.h"

#include "background.h"
#include "barrier.h"
#include "bits.h"
#include "bytes.h"

extern "C" i64 add(i64* word, i64 n) { return __atomic_add_fetch(word, n, __ATOMIC_SEQ_CST); }

extern "C" bool replace(i64* word, i64 old, i64 value) {
    return __atomic_compare_exchange_n(word, &old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

// Python makes its structs from this table, so their sizes and offsets cannot differ from ours.
// Types have the codes of Python's `struct` module.
template <class T> constexpr char CODE = 0;
template <class T> constexpr char CODE<T*> = 'P';
template <> constexpr char CODE<i64> = 'q';
template <> constexpr char CODE<u32> = 'I';
template <> constexpr char CODE<int> = 'i';
template <> constexpr char CODE<double> = 'd';

struct Member { const char* path; i64 offset; char code; };
#define AT(S, member) {#S "." #member, offsetof(S, member), CODE<decltype(S{}.member)>}
#define END(S) {#S ".", sizeof(S), 0}
#define G(member) AT(Gpu, member)
#define W(member) AT(Walk, member)
#define R(member) AT(Walk, region.member)

extern "C" const Member members[] = {
    AT(Lock, holder), AT(Lock, takes), END(Lock),
    AT(Gate, turn), AT(Gate, side), AT(Gate, summing), AT(Gate, passes), END(Gate),
    AT(Job, walk), AT(Job, halt), AT(Job, done), END(Job),
    G(cuCtxSetCurrent), G(cuLaunchKernel), G(cuMemcpyAsync), G(cuEventRecord),
    G(cuEventSynchronize), G(cuStreamSynchronize), G(context), G(stream), G(ready), G(kernel),
    G(events), G(threads), G(chunk), G(diverged), G(distances), G(stage), END(Gpu),
    R(rows), R(row_count), R(plane_bytes), R(c_plane), R(m_plane), R(op),
    R(by_caller), R(params.alpha), R(params.share), R(params.share_so_far), R(params.outer_lr),
    R(params.outer_momentum), R(params.key), R(params.first), R(params.exceeds_cache),
    W(shards), W(locks), W(gate), W(gpu), W(stamps), W(size), W(stripe_bytes), W(shard_count),
    W(planes), W(in_flight), W(ticket), W(taken), W(started), W(done), W(offered), W(waited),
    W(distance), W(pid), W(diverged), W(error), END(Walk), {},
};
