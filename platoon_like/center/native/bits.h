// The coding of joins in one bit an element, for float32 on a CPU. cluster/bits.py describes it.

constexpr int HALF = 32, CODED = 2 * HALF;

struct __attribute__((packed)) Code {
    u32 signs[2];
    u16 size;  // as a bfloat16
};

FOR_EACH_CPU static void encode_blocks(const float* values, const float* base, Code* codes, i64 n) {
    static const float zeros[CODED] = {};
    for (i64 block = 0; block < n; ++block, values += CODED) {
        const float* from = base ? base + block * CODED : zeros;
        float sizes[HALF] = {};
        for (int half = 0; half < 2; ++half) {
            u32 signs = 0;
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
            for (int i = 0; i < HALF; ++i) {
                float change = values[half * HALF + i] - from[half * HALF + i];
                change = pick(is_finite(change), change, 0.0f);
                signs |= bits(change) >> 31 << i;
                sizes[i] += __builtin_fabsf(change) / CODED;
            }
            codes[block].signs[half] = signs;
        }
        float sums[8];
        for (int i = 0; i < 8; ++i) sums[i] = sizes[i] + sizes[i + 8] + sizes[i + 16] + sizes[i + 24];
        float size = 0;
        for (float sum : sums) size += sum;
        codes[block].size = bits(size) >> 16;
    }
}

FOR_EACH_CPU static void decode_blocks(const Code* codes, const float* factors, i64 count,
                                       const float* base, float* out, i64 n) {
    for (i64 block = 0; block < n; ++block, base += CODED, out += CODED) {
        float sums[CODED] = {};
        for (i64 j = 0; j < count; ++j) {
            Code code = codes[j * n + block];
            u32 size = bits(cast<float>(u32(code.size) << 16) * factors[j]);
            u32 low = code.signs[0], high = code.signs[1];
#pragma GCC unroll 1
            for (int i = 0; i < HALF; ++i) {
                sums[i] += cast<float>(size ^ low >> i << 31);
                sums[HALF + i] += cast<float>(size ^ high >> i << 31);
            }
        }
#pragma GCC ivdep
        for (int i = 0; i < CODED; ++i) out[i] = base[i] + sums[i];
    }
}

extern "C" void encode(const float* values, const float* base, Code* codes, i64 n) {
    encode_blocks(values, base, codes, n);
}

extern "C" void decode(const Code* codes, const float* factors, i64 count, const float* base,
                       float* out, i64 n) {
    decode_blocks(codes, factors, count, base, out, n);
}
