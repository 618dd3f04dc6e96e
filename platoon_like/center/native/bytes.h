// Eight bits an element, for float32 on a CPU. ddp/codes.py describes the code.

struct __attribute__((packed)) ByteCode {
    signed char roots[CODED];
    u16 scale;  // as a bfloat16
};

FOR_EACH_CPU static void encode_byte_blocks(const float* __restrict values,
                                            ByteCode* __restrict codes, i64 n) {
    for (i64 block = 0; block < n; ++block, values += CODED) {
        u32 largest = 0;  // as bits, among which a NaN is larger than any number
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
        for (int i = 0; i < CODED; ++i) {
            u32 size = bits(values[i]) & 0x7fffffff;
            largest = size > largest ? size : largest;
        }
        float scale = cast<float>(largest) * ((1 + 0x1p-7f) / (127 * 127));
        codes[block].scale = BFloat16::nearest(scale < 0x1p-126f ? 0x1p-126f : scale);
        float inverse = 1 / BFloat16::widen(codes[block].scale);
#pragma GCC unroll 1
        for (int i = 0; i < CODED; ++i) {
            float root = __builtin_sqrtf(__builtin_fabsf(values[i]) * inverse) + 0.5f;
            codes[block].roots[i] = int(__builtin_copysignf(root < 127 ? root : 127, values[i]));
        }
    }
}

FOR_EACH_CPU static void decode_byte_blocks(const ByteCode* __restrict codes, i64 count, i64 apart,
                                            float factor, float* __restrict out, i64 n) {
    for (i64 block = 0; block < n; ++block, out += CODED) {
        float sums[CODED] = {};
        for (i64 j = 0; j < count; ++j) {
            const ByteCode& code = codes[j * apart + block];
            float scale = BFloat16::widen(code.scale);
#pragma GCC unroll 1
            for (int i = 0; i < CODED; ++i) {
                float root = code.roots[i];
                sums[i] += root * __builtin_fabsf(root) * scale;
            }
        }
        for (int i = 0; i < CODED; ++i) out[i] = sums[i] * factor;
    }
}

extern "C" void encode_bytes(const float* values, ByteCode* codes, i64 n) {
    encode_byte_blocks(values, codes, n);
}

// Writes the sum of `count` codes of `n` blocks, times `factor`. They begin `apart` blocks apart.
extern "C" void decode_bytes(const ByteCode* codes, i64 count, i64 apart, double factor, float* out,
                             i64 n) {
    decode_byte_blocks(codes, count, apart, factor, out, n);
}
