// The least that any exchange can cost: one in-place loop over two private arrays.
void easgd(float* restrict x, float* restrict c, long n, float alpha) {
    for (long i = 0; i < n; ++i) {
        float d = alpha * (x[i] - c[i]);
        x[i] -= d;
        c[i] += d;
    }
}

// The same for asgd, which has a third array.
void asgd(float* restrict x, float* restrict c, float* restrict pulled, long n, float unused) {
    for (long i = 0; i < n; ++i) x[i] = pulled[i] = c[i] += x[i] - pulled[i];
}
