// From a range of the center's bytes to the updates of its elements.

// __init__.py has the same Format and Role, and layout.py makes the Rows.
enum Format { BYTES, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };
enum Role { TRAINED, BUFFER, LOCAL };

struct Row {      // one tensor
    i64 address;  // of the worker's weights
    i64 begin;    // its bytes in the center are [begin, end)
    i64 end;
    i64 format;
    i64 role;
    i64 anchor;  // the address of its x₀, which is the worker's own, or 0 if it has none
};

// A range of the center's bytes, and the update to apply there.
// The center's memory is a few planes of the same layout: c, its spare, m, its spare. Committing
// a round flips `side`, which swaps each with its spare. With no spares, m is plane 1.
struct Region {
    const Row* rows;
    i64 row_count;
    i64 center;  // where plane 0 would begin, if the whole of it lay around [begin, end)
    i64 plane_bytes;
    i64 side;
    i64 c_plane;
    i64 m_plane;
    i64 begin;
    i64 end;
    i64 op;
    i64 by_caller;  // whether the trained tensors are left to a rule that is written in Python
    Params params;

    INLINE i64 plane(i64 index) const { return center + (index ^ side) * plane_bytes; }
};

struct Tally {
    u32 diverged;
    float distance;  // Σ(x − c)², before the update
};

// Updates an element, if that is safe. One that is not finite counts as diverged unless both
// sides agree, as in a mask that holds −inf.
template <class U, class F = typename U::Format>
INLINE void update(Element<F>& e, const Params& k, u32& diverged, float& distance) {
    const Element<F> old = e;
    U::update(e, k);
    if constexpr (U::GUARD == REPORT) diverged |= !is_finite(F::widen(old.x));
    if constexpr (U::GUARD == REPORT_AND_SKIP) {
        auto gap = F::widen(old.x) - old.c;
        bool sound = is_finite(gap);
        if constexpr (U::WRITES & X0) sound &= is_finite(e.c);
        if constexpr (U::WRITES & SPARE) sound &= is_finite(e.spare);
        diverged |= !sound & (bits(F::widen(old.x)) != bits(old.c));
        distance += pick(sound, float(gap) * float(gap), 0.0f);
        e.x = pick(sound, e.x, old.x);
        e.c = pick(sound, e.c, old.c);
        e.spare = pick(sound, e.spare, old.c);
        e.m = pick(sound, e.m, old.m);
        e.spare_m = pick(sound, e.spare_m, old.m);
        e.x0 = pick(sound, e.x0, old.x0);
    }
}

// Where a run of elements begins. W and R are one weight and one real, or several side by side.
template <class W, class R>
struct Arrays {
    W* x;
    R *c, *spare, *m, *spare_m, *x0;

    template <int fields, class E>
    INLINE void load(i64 i, E& e) const {
        if constexpr (fields & X) e.x = x[i];
        if constexpr (fields & C) e.c = c[i];
        if constexpr (fields & SPARE) e.spare = spare[i];
        if constexpr (fields & M) e.m = m[i];
        if constexpr (fields & X0) e.x0 = x0[i];
    }
    template <int fields, class E>
    INLINE void store(i64 i, const E& e) const {
        if constexpr (fields & X) x[i] = e.x;
        if constexpr (fields & C) c[i] = e.c;
        if constexpr (fields & SPARE) spare[i] = e.spare;
        if constexpr (fields & M) m[i] = e.m;
        if constexpr (fields & SPARE_M) spare_m[i] = e.spare_m;
        if constexpr (fields & X0) x0[i] = e.x0;
    }
};

template <class U>
using ArraysOf = Arrays<typename U::Weight, typename U::Center>;

template <class U>
INLINE void update_at(const ArraysOf<U>& at, i64 i, const Params& k, u32 counter, u32& diverged,
                      float& distance) {
    Element<typename U::Format> e = {};
    e.counter = counter;
    at.template load<U::READS>(i, e);
    update<U>(e, k, diverged, distance);
    at.template store<U::WRITES>(i, e);
}

// Applies U to n elements, with counters from `counter` up. Each platform brings its own loop.
template <class U>
INLINE Tally loop(ArraysOf<U> at, i64 n, Params k, u32 counter);

// The part of one tensor that lies in a region.
struct Piece {
    const Region& s;
    const Row& row;
    Tally tally;

    template <class U>
    INLINE void with(const Params& k) {
        using Real = typename U::Center;
        constexpr i64 width = sizeof(Real);
        i64 begin = row.begin > s.begin ? row.begin : s.begin;
        i64 end = row.end < s.end ? row.end : s.end;
        ArraysOf<U> at = {
            reinterpret_cast<typename U::Weight*>(row.address) + (begin - row.begin) / width,
            reinterpret_cast<Real*>(s.plane(s.c_plane) + begin),
            reinterpret_cast<Real*>(s.plane(s.c_plane ^ 1) + begin),
            reinterpret_cast<Real*>(s.plane(s.m_plane) + begin),
            reinterpret_cast<Real*>(s.plane(s.m_plane ^ 1) + begin),
            reinterpret_cast<Real*>(row.anchor + begin - row.begin),
        };
        tally = loop<U>(at, (end - begin) / width, k, k.key + u32(begin / width));
    }
};

template <class F>
INLINE void choose_update(Piece& piece) {
    i64 op = piece.s.op;
    Params k = piece.s.params;
    if (op == MEAN) k.outer_lr = 1, k.outer_momentum = 0;
    if (piece.row.role == LOCAL) return choose_copy<F>(op, k, piece);
    if (piece.row.role == BUFFER && choose_for_buffer<F>(op, k, piece)) return;
    choose_for_trained<F>(op, k, piece);
}

INLINE Tally apply(const Region& s, const Row& row) {
    if ((s.op == ANCHOR && !row.anchor) || (s.op == PULL_SHARED && row.role == LOCAL)) return {};
    if (s.by_caller && row.role == TRAINED && row.format != BYTES) return {};
    Piece piece = {s, row, {}};
    switch (row.format) {
        case FLOAT16: choose_update<Float16>(piece); break;
        case BFLOAT16: choose_update<BFloat16>(piece); break;
        case FLOAT32: choose_update<Plain<float>>(piece); break;
        case FLOAT64: choose_update<Plain<double>>(piece); break;
        default: choose_copy<Plain<u8>>(s.op, s.params, piece);
    }
    return piece.tally;
}

// Updates every tensor that meets the region, and adds the trained ones' part to `distance`.
// Returns the first row that diverged, or -1.
INLINE int update_region(const Region& s, float& distance) {
    i64 first = 0;
    for (i64 last = s.row_count; first < last;) {
        i64 middle = (first + last) / 2;
        if (s.rows[middle].end <= s.begin) first = middle + 1;
        else last = middle;
    }
    int diverged = -1;
    for (i64 i = first; i < s.row_count && s.rows[i].begin < s.end; ++i) {
        Tally tally = apply(s, s.rows[i]);
        if (tally.diverged && diverged < 0) diverged = int(i);
        if (s.rows[i].role == TRAINED) distance += tally.distance;
    }
    return diverged;
}
