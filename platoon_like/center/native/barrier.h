// Where workers that average gradients wait for each other. The gate counts their finished passes.
// A cancellation freezes the count, so all of them agree on how far they had come.

constexpr u32 CANCELLED = 1u << 31;
constexpr double SPIN_SECONDS = 200e-6;  // about what it costs to sleep and be woken

extern "C" void count_pass(Gate* gate) {
    u32 passes = __atomic_load_n(&gate->passes, __ATOMIC_SEQ_CST);
    while (!(passes & CANCELLED) && !__atomic_compare_exchange_n(&gate->passes, &passes, passes + 1,
                                                                 true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
    }
    syscall(SYS_futex, &gate->passes, FUTEX_WAKE, INT_MAX);
}

extern "C" void cancel_passes(Gate* gate) {
    __atomic_or_fetch(&gate->passes, CANCELLED, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &gate->passes, FUTEX_WAKE, INT_MAX);
}

// Returns `gate->passes` once `count` passes have finished or the count is cancelled, or after
// about a tenth of a second.
extern "C" u32 await_passes(Gate* gate, u32 count) {
    for (double start = now();;) {
        u32 passes = __atomic_load_n(&gate->passes, __ATOMIC_SEQ_CST);
        double waited = now() - start;
        if (passes >= count || waited > 0.1) return passes;
        if (waited > SPIN_SECONDS) await_change(&gate->passes, passes);
    }
}
