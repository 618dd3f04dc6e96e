// The updates of one element. rules.py says which of them each rule applies, and in what order.

// __init__.py has the same Op.
enum Op {
    PULL, PUSH, ANCHOR, EXCHANGE, DOWNPOUR, OFFER, RECOIL, SUM, OUTER, MEAN, ADD_GRADIENT,
    TAKE_GRADIENT, PULL_SHARED, JOIN, CORRECTED_EXCHANGE, ANCHOR_UNCORRECTED, ANCHOR_CORRECTED
};

struct Params {
    double alpha;  // α or, in a pass of gradients, what a gradient is multiplied by
    double share;  // 1 / p
    double share_so_far;  // 1 / n, in the nth pass of a round
    double outer_lr;
    double outer_momentum;
    u32 key;    // seeds the stochastic rounding
    u32 first;  // whether this pass opens its round
    i64 exceeds_cache;  // whether the weights are too many to stay in a CPU's cache
};

// An update declares which fields it reads and writes, and no other memory is touched.
enum Field { X = 1, C = 2, SPARE = 4, M = 8, SPARE_M = 16, X0 = 32 };

template <class F>
struct Element {
    using Real = typename F::Center;
    typename F::Weight x;  // the worker's weight
    Real c;                // the center
    Real spare;            // a synchronous round's sum, and at last the next center
    Real m;                // the outer momentum or, on several machines, the sum of corrections
    Real spare_m;          // the next m, until the round is committed
    Real x0;               // the anchor: the last pull or, for a buffer, x after an exchange
    u32 counter;           // picks this element's rounding noise
};

// What an update does about an element that is not finite.
enum Guard { NOTHING, REPORT, REPORT_AND_SKIP };

template <class F, int reads, int writes, Guard guard = REPORT_AND_SKIP>
struct Update : F {
    using Format = F;
    using Real = typename F::Center;
    static constexpr int READS = reads, WRITES = writes;
    static constexpr Guard GUARD = guard;

    // x −= α(x − c), and returns what x lost.
    static INLINE Real shed(Element<F>& e, const Params& k) {
        Real old = F::widen(e.x), d = Real(k.alpha) * (old - e.c);
        if constexpr (!F::NARROW) {
            e.x = old - d;
            return d;
        } else {  // rounding to nearest would swallow a small pull
            e.x = F::stochastic(old - d, noise(e.counter));
            return old - F::widen(e.x);
        }
    }

    // The center after a step of SGD on `gradient`, with Nesterov momentum if it is read.
    static INLINE Real descend(Element<F>& e, const Params& k, Real gradient) {
        if constexpr (reads & M) {
            e.spare_m = e.m = Real(k.outer_momentum) * e.m + gradient;
            gradient += Real(k.outer_momentum) * e.m;
        }
        return e.c - Real(k.outer_lr) * gradient;
    }
};

template <class F, int from = C>
struct Pull : Update<F, from, X, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) {
        e.x = F::nearest(from == C ? e.c : e.spare);
    }
};

template <class F, int to = C>
struct Push : Update<F, X, to, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) { e.c = e.spare = e.x0 = F::widen(e.x); }
};

// easgd: d = α(x − c); x −= d; c += d
template <class F>
struct Exchange : Update<F, X | C, X | C> {
    static INLINE void update(Element<F>& e, const Params& k) { e.c += Exchange::shed(e, k); }
};

// Several machines: x is the mean of their centers' snapshots, and x₀ this machine's own.
template <class F>
struct Join : Update<F, X | C | M | X0, C | M, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) {
        auto mean = F::widen(e.x), correction = pick(mean != e.x0, mean - e.x0, typename F::Center(0));
        e.c = pick(e.c == e.x0, mean, e.c + correction);  // centers at rest get the same bits
        e.m += correction;
    }
};

// easgd on several machines. The workers would pull the center back after a join has corrected it.
// So each first adds the corrections that it has not had, and its x₀ is the sum of those it has.
template <class F>
struct CorrectedExchange : Update<F, X | C | M | X0, X | C | X0> {
    static INLINE void update(Element<F>& e, const Params& k) {
        auto old = F::widen(e.x);
        e.x = F::nearest(old + (e.m - e.x0));
        e.x0 = F::NARROW ? e.x0 + (F::widen(e.x) - old) : e.m;
        e.c += CorrectedExchange::shed(e, k);
    }
};

// Sets x₀ for weights from a checkpoint, which have had none of the joins' corrections.
template <class F>
struct AnchorUncorrected : Update<F, 0, X0, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) { e.x0 = typename F::Center(0); }
};

// Sets x₀ for weights from the center, which has had all the joins' corrections. It pulls the
// center again as it does so, since a join may come between any two passes.
template <class F>
struct AnchorCorrected : Update<F, C | M, X | X0, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) { e.x = F::nearest(e.c), e.x0 = e.m; }
};

// asgd: c += x − x₀; x = x₀ = c
template <class F, int m>
struct Downpour : Update<F, X | C | X0 | m, X | C | X0 | m> {
    static INLINE void update(Element<F>& e, const Params& k) {
        e.c = Downpour::descend(e, k, e.x0 - F::widen(e.x));
        e.x = F::nearest(e.c);
        e.x0 = F::widen(e.x);
    }
};

// easgd-sync: the next center is c + Σ dᵢ. No weight changes until the round is committed.
template <class F>
struct Offer : Update<F, X | C | SPARE, SPARE> {
    static INLINE void update(Element<F>& e, const Params& k) {
        e.spare = pick(k.first, e.c, e.spare) + Offer::shed(e, k);
    }
};

// easgd-sync, after the commit: xᵢ −= dᵢ, against the old center and with the same rounding.
template <class F>
struct Recoil : Update<F, X | C, X> {
    static INLINE void update(Element<F>& e, const Params& k) { Recoil::shed(e, k); }
};

// local-sgd and diloco sum c − xᵢ, so that a constant stays exactly as it is.
template <class F>
struct Sum : Update<F, X | C | SPARE, SPARE> {
    static INLINE void update(Element<F>& e, const Params& k) {
        e.spare = pick(k.first, typename F::Center(0), e.spare) + (e.c - F::widen(e.x));
    }
};

// The round's last worker also takes the outer step on the mean.
template <class F, int m>
struct Outer : Update<F, X | C | SPARE | m, SPARE | (m ? SPARE_M : 0)> {
    static INLINE void update(Element<F>& e, const Params& k) {
        Sum<F>::update(e, k);
        e.spare = Outer::descend(e, k, e.spare * typename F::Center(k.share));
    }
};

// allreduce: here x is a gradient. The round's first pass does not read the sum, so it begins at 0.
template <class F, int sum>
struct AddGradient : Update<F, X | sum, SPARE, REPORT> {
    static INLINE void update(Element<F>& e, const Params& k) {
        e.spare += typename F::Center(k.alpha) * F::widen(e.x);
    }
};

template <class F>
struct TakeGradient : Update<F, SPARE, X, NOTHING> {
    static INLINE void update(Element<F>& e, const Params& k) {
        e.x = F::nearest(typename F::Center(k.alpha) * e.spare);
    }
};

// An element of a buffer that only one side has changed takes that side's value, so a mask stays 0
// or 1. One that both have changed is blended, under every rule by a convex update: summed steps and
// momentum drive a running variance below zero.
template <class F>
struct Merge : Update<F, X | C | X0, X | C | X0> {
    static INLINE void update(Element<F>& e, const Params& k) {
        auto own = e.x, taken = F::nearest(e.c);
        bool ours = F::widen(own) != e.x0, theirs = F::widen(taken) != e.x0;
        auto blend = e.c + Merge::shed(e, k);
        e.c = pick(ours, pick(theirs, blend, F::widen(own)), e.c);
        e.x = pick(ours, pick(theirs, e.x, own), taken);
        e.x0 = F::widen(e.x);
    }
};

// Merges a buffer in a synchronous round, which all workers begin with the center's buffers. If
// they have all changed an element, the result is their mean.
template <class F>
struct MergeIntoRound : Update<F, X | C | SPARE, SPARE> {
    static INLINE void update(Element<F>& e, const Params& k) {
        auto own = F::widen(e.x), so_far = pick(k.first, e.c, e.spare);
        auto blend = so_far + typename F::Center(k.share_so_far) * (own - so_far);
        bool ours = own != F::widen(F::nearest(e.c)), theirs = so_far != e.c;
        e.spare = pick(ours, pick(theirs, blend, own), so_far);
    }
};

// Merges a buffer in a join, between this machine's center and the mean of all machines' centers.
template <class F>
struct JoinBuffer : Update<F, X | C | X0, C, NOTHING> {
    static INLINE void update(Element<F>& e, const Params&) {
        auto mean = F::widen(e.x);
        e.c = pick(mean != e.x0, pick(e.c != e.x0, (e.c + mean) / 2, mean), e.c);
    }
};

// Each of the three choose_ functions picks a tensor's update U, and calls run.with<U>(params).
template <class F, class Run>
INLINE void choose_for_trained(i64 op, const Params& k, Run& run) {
    bool momentum = k.outer_momentum != 0;
    switch (op) {
        case PULL_SHARED:
        case PULL: return run.template with<Pull<F>>(k);
        case PUSH: return run.template with<Push<F>>(k);
        case ANCHOR: return run.template with<Push<F, X0>>(k);
        case EXCHANGE: return run.template with<Exchange<F>>(k);
        case JOIN: return run.template with<Join<F>>(k);
        case CORRECTED_EXCHANGE: return run.template with<CorrectedExchange<F>>(k);
        case ANCHOR_UNCORRECTED: return run.template with<AnchorUncorrected<F>>(k);
        case ANCHOR_CORRECTED: return run.template with<AnchorCorrected<F>>(k);
        case DOWNPOUR:
            if (momentum) return run.template with<Downpour<F, M>>(k);
            return run.template with<Downpour<F, 0>>(k);
        case OFFER: return run.template with<Offer<F>>(k);
        case RECOIL: return run.template with<Recoil<F>>(k);
        case SUM: return run.template with<Sum<F>>(k);
        case MEAN:
        case OUTER:
            if (momentum) return run.template with<Outer<F, M>>(k);
            return run.template with<Outer<F, 0>>(k);
        case ADD_GRADIENT:
            if (k.first) return run.template with<AddGradient<F, 0>>(k);
            return run.template with<AddGradient<F, SPARE>>(k);
        case TAKE_GRADIENT: return run.template with<TakeGradient<F>>(k);
    }
}

// Returns false if the buffer is to be treated as a trained tensor is.
template <class F, class Run>
INLINE bool choose_for_buffer(i64 op, const Params& k, Run& run) {
    bool elastic = op == EXCHANGE || op == CORRECTED_EXCHANGE;
    if (op == DOWNPOUR || (elastic && k.alpha != 0)) run.template with<Merge<F>>(k);
    else if (elastic) run.template with<Exchange<F>>(k);
    else if (op == JOIN) run.template with<JoinBuffer<F>>(k);
    else if (op == ANCHOR_UNCORRECTED || op == ANCHOR_CORRECTED) run.template with<Push<F, X0>>(k);
    else if (op == RECOIL) run.template with<Pull<F, SPARE>>(k);  // which is the new center
    else if (op == OFFER || op == SUM || op == OUTER || op == MEAN) run.template with<MergeIntoRound<F>>(k);
    else return false;
    return true;
}

// Integers, booleans and local tensors are never interpolated: the center keeps the latest worker's.
template <class F, class Run>
INLINE void choose_copy(i64 op, const Params& k, Run& run) {
    if (op == PULL || op == PULL_SHARED) run.template with<Pull<F>>(k);
    if (op == PUSH || op == EXCHANGE || op == CORRECTED_EXCHANGE || op == DOWNPOUR) run.template with<Push<F>>(k);
    if (op == OFFER || op == OUTER || op == MEAN) run.template with<Push<F, SPARE>>(k);
}
