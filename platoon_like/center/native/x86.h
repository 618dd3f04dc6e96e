// Quicker ways through a block on x86, which compilers do not find. They give the same bits.

// float16 weights that have been converted to float32. They round to the same values as Float16's.
struct WidenedFloat16 : Plain<float> {
    static constexpr bool NARROW = true;

    static INLINE float stochastic(float v, u32 random) {
        float size = cast<float>(bits(v) & 0x7fffffff);
        float lift = pick(size < 0x1p-14f, 0x1p-14f, 0.0f);  // into a range with the same spacing
        u32 rounded = at_most((bits(size + lift) + (random >> 19)) & ~0x1fffu, bits(65504.0f));
        return cast<float>((bits(v) & 0x80000000u) | bits(cast<float>(rounded) - lift));
    }
};

struct FiniteExchange : Exchange<WidenedFloat16> {
    static constexpr Guard GUARD = NOTHING;
};

// Returns Σ(x − c)², which is finite only if every element of both is.
__attribute__((target("avx2,f16c"))) static float widen_block(const u16* x, const float* c, float* to) {
    __m256 sums = _mm256_setzero_ps();
    for (int i = 0; i < BLOCK; i += 8) {
        __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(x + i)));
        __m256 gap = wide - _mm256_loadu_ps(c + i);
        sums += gap * gap;
        __builtin_prefetch(x + i + 4 * BLOCK);  // so that memory works while the update computes
        __builtin_prefetch(c + i + 4 * BLOCK);
        _mm256_storeu_ps(to + i, wide);
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

__attribute__((target("avx2,f16c"))) static void narrow_block(const float* from, u16* to) {
    for (int i = 0; i < BLOCK; i += 8) {
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
    }
}

// The processor converts float16 several times faster than formats.h does.
template <>
INLINE bool update_block_quickly<Exchange<Float16>>(const ArraysOf<Exchange<Float16>>& at, i64 start,
                                                    const Params& k, u32 counter, Sums& sums) {
    if (!__builtin_cpu_supports("avx2")) return false;
    alignas(64) float wide[BLOCK];
    float distance = widen_block(at.x + start, at.c + start, wide);
    if (!is_finite(distance)) return false;
    sums.distances[0] += distance;
    update_block<FiniteExchange>({wide, at.c + start}, 0, BLOCK, k, counter, sums);
    narrow_block(wide, at.x + start);
    return true;
}

using TakeFloats = TakeGradient<Plain<float>>;

// Writes the mean gradient with streaming stores, since an ordinary store would first read from
// memory the gradient that it replaces. The lock's release is the fence that such stores need.
template <>
INLINE bool update_block_quickly<TakeFloats>(const ArraysOf<TakeFloats>& at, i64 start,
                                             const Params& k, u32 counter, Sums& sums) {
    if (!k.exceeds_cache || u64(at.x + start) % 64) return false;
    alignas(64) float mean[BLOCK];
    update_block<TakeFloats>({mean, nullptr, at.spare + start}, 0, BLOCK, k, counter, sums);
    for (int i = 0; i < BLOCK; i += 4) _mm_stream_ps(at.x + start + i, _mm_load_ps(mean + i));
    return true;
}
