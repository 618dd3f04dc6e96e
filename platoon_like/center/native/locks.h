// A stripe's lock, the gate that admits a round's passes in order, and the waits for them.

struct alignas(64) Lock {
    int holder;
    u32 takes;
    pthread_mutex_t mutex;
};

struct Gate {
    u32 turn;  // the ticket that may enter next
    u32 side;  // as in Region
    u32 summing;  // whether some pass has begun the sum of this step's gradients
    u32 passes;   // see barrier.h
};

constexpr timespec PATIENCE = {0, 100'000'000};  // a wait returns to its caller after this long
constexpr double TEARDOWN_SECONDS = 5;
constexpr int PIDFD_OPEN = 434;  // the system call, which older headers do not name

static double now() {
    timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

// Sleeps while `word` is `value`. Unlike a condition variable, a futex outlives a dead waiter.
static u32 await_change(u32* word, u32 value) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, &PATIENCE);
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

static void publish(u32* word, u32 value) {
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX);
}

// A holder is usually a fraction of a stripe ahead. A sleep and a wake-up cost more, so spin first.
static int wait_for(pthread_mutex_t* mutex) {
    for (double until = now() + 50e-6; now() < until;) {
        if (int status = pthread_mutex_trylock(mutex); status != EBUSY) return status;
    }
    timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PATIENCE.tv_nsec;
    deadline.tv_sec += deadline.tv_nsec / 1'000'000'000;
    deadline.tv_nsec %= 1'000'000'000;
    return pthread_mutex_timedlock(mutex, &deadline);
}

extern "C" bool wait_for_turn(Gate* gate, u32 ticket) {
    u32 turn = __atomic_load_n(&gate->turn, __ATOMIC_SEQ_CST);
    for (double start = now(); turn != ticket && now() - start < 0.1;) {
        turn = await_change(&gate->turn, turn);
    }
    return turn == ticket;
}

// A dead holder's lock is handed on before its process is torn down, and until then its GPU
// kernel may still be writing.
static void await_teardown(int pid) {
    pollfd process = {int(syscall(PIDFD_OPEN, pid, 0)), POLLIN, 0};  // poll ignores a -1
    double deadline = now() + TEARDOWN_SECONDS;
    while (kill(pid, 0) == 0 && now() < deadline && poll(&process, 1, 1) <= 0) continue;
    if (process.fd >= 0) close(process.fd);
}

// Lets the next ticket in, if it is this one's turn.
extern "C" void pass_turn(Gate* gate, u32 ticket) {
    __atomic_compare_exchange_n(&gate->turn, &ticket, ticket + 1, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &gate->turn, FUTEX_WAKE, INT_MAX);
}

extern "C" int init_locks(Lock* locks, i64 count) {
    pthread_mutexattr_t attributes;
    int status = pthread_mutexattr_init(&attributes) |
                 pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED) |
                 pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (i64 i = 0; i < count; ++i) status |= pthread_mutex_init(&locks[i].mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
    return status;
}
