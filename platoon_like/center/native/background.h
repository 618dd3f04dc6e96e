// A pass on a thread of its own. That thread never returns to Python, so it never needs the GIL.

constexpr u32 ENDED = UINT_MAX;
constexpr i64 ABORT = 2;  // as in block.py

struct Job {
    Walk* walk;  // null ends the thread
    const i64* halt;
    u32 orders;  // counts the calls of `order`
    u32 done;    // stripes whose weights are final, or ENDED once no lock is held
};

// The thread's main loop: it makes one pass for each order, until an order has no walk.
extern "C" void serve(Job* job) {
    for (u32 served = 0;; ++served) {
        while (await_change(&job->orders, served) == served) continue;
        if (!job->walk) return;
        while (!walk_stripes(job->walk, &job->done)) {
            if (__atomic_load_n(job->halt, __ATOMIC_SEQ_CST) != ABORT) continue;
            abandon(job->walk);
            break;
        }
        publish(&job->done, ENDED);
    }
}

// Has the thread begin the job's pass. Call it only after the previous pass has ENDED.
extern "C" void order(Job* job) {
    job->done = 0;
    publish(&job->orders, job->orders + 1);
}

// Returns `done` once it has reached `stripes`, or after about a tenth of a second.
extern "C" u32 await_stripes(Job* job, u32 stripes) {
    u32 done = __atomic_load_n(&job->done, __ATOMIC_SEQ_CST);
    for (double start = now(); done < stripes && now() - start < 0.1;) {
        done = await_change(&job->done, done);
    }
    return done;
}
