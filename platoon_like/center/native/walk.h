// The walk over the stripes, hand over hand. Every pass runs this code, on a CPU or a GPU.

// When a pass began to wait for a stripe's lock, if it did; when it took it; and when it was done.
struct Stamps {
    double asked, taken, done;
};

// What a pass needs if its weights or center are on a GPU. Driver functions return 0 or an error.
struct Gpu {
    int (*cuCtxSetCurrent)(void* context);
    int (*cuLaunchKernel)(void* kernel, u32 blocks, u32, u32, u32 threads, u32, u32,
                          u32 shared_bytes, void* stream, void** arguments, void** extra);
    int (*cuMemcpyAsync)(i64 to, i64 from, i64 bytes, void* stream);
    int (*cuEventRecord)(void* event, void* stream);
    int (*cuEventSynchronize)(void* event);
    int (*cuStreamSynchronize)(void* stream);
    void *context, *stream;
    void* ready;    // an event that follows the script's last writes to the weights
    void* kernel;   // null when the weights are in host memory
    void** events;  // one for each stripe in flight
    i64 threads, chunk, diverged, distances;  // the last three as update_kernel takes them
    i64 stage;  // pinned memory for one stripe of each plane, if the center is reached by copies
};

// A pass and how far it has come, so that it can return to its caller and be resumed.
struct Walk {
    Region region;
    const i64* shards;  // their addresses. Stripe k lies in shard k mod `shard_count`.
    Lock* locks;
    Gate* gate;
    Gpu* gpu;        // null when all is in host memory
    Stamps* stamps;  // one for each stripe, zeroed before a pass, or null if none are wanted
    i64 size, stripe_bytes, shard_count, planes, in_flight;
    i64 ticket;                // its turn at the gate, or -1 to enter at any time
    i64 taken, started, done;  // stripes so far
    i64 offered;               // the address of the stripe that the caller is to update, or 0
    double waited, distance;
    int pid, diverged, error;
};

// Records the time of a moment in a stripe's work, unless an earlier try has recorded it.
static void stamp(Walk* walk, i64 stripe, double Stamps::*moment) {
    if (walk->stamps && !(walk->stamps[stripe].*moment)) walk->stamps[stripe].*moment = now();
}

// Takes the stripe's lock, or returns false after a tenth of a second.
extern "C" bool take(Walk* walk, i64 stripe) {
    Lock& lock = walk->locks[stripe];
    bool in_turn = stripe == 0 && walk->ticket >= 0;
    int status = in_turn ? EBUSY : pthread_mutex_trylock(&lock.mutex);
    if (status == EBUSY) {
        stamp(walk, stripe, &Stamps::asked);
        double start = now();
        if (!in_turn || wait_for_turn(walk->gate, walk->ticket)) status = wait_for(&lock.mutex);
        walk->waited += now() - start;
    }
    if (status != 0 && status != EOWNERDEAD) return false;
    int previous = lock.holder;
    lock.holder = walk->pid;
    ++lock.takes;
    if (status == EOWNERDEAD) {
        pthread_mutex_consistent(&lock.mutex);
        if (previous) await_teardown(previous);
    }
    walk->taken = stripe + 1;
    stamp(walk, stripe, &Stamps::taken);
    // `side` is read under the first lock, so no round that writes to that side can overtake.
    if (stripe == 0 && walk->gate) walk->region.side = walk->gate->side;
    if (stripe == 0 && walk->region.op == ADD_GRADIENT) {  // workers add in any order
        walk->region.params.first = !walk->gate->summing;
        walk->gate->summing = true;
    }
    if (in_turn) pass_turn(walk->gate, walk->ticket);
    return true;
}

// Drops the stripe's lock, if this process holds it.
extern "C" void drop(Walk* walk, i64 stripe) {
    Lock& lock = walk->locks[stripe];
    if (lock.holder != walk->pid) return;
    lock.holder = 0;
    pthread_mutex_unlock(&lock.mutex);
}

static Region region_of(const Walk* walk, i64 stripe) {
    Region s = walk->region;
    s.begin = stripe * walk->stripe_bytes;
    s.end = s.begin + walk->stripe_bytes < walk->size ? s.begin + walk->stripe_bytes : walk->size;
    i64 count = walk->shard_count;
    s.center = walk->shards[stripe % count] + stripe / count * walk->stripe_bytes - s.begin;
    return s;
}

// Copies a stripe to the stage, or back. This and the next two return the driver's error.
static int copy_stripe(const Walk* walk, i64 stripe, bool back) {
    const Gpu& gpu = *walk->gpu;
    Region s = region_of(walk, stripe);
    for (i64 plane = 0; plane < walk->planes; ++plane) {
        i64 ends[] = {gpu.stage + plane * walk->stripe_bytes,
                      s.center + plane * s.plane_bytes + s.begin};
        int error = gpu.cuMemcpyAsync(ends[back], ends[!back], s.end - s.begin, gpu.stream);
        if (error) return error;
    }
    return gpu.cuStreamSynchronize(gpu.stream);
}

static int start(Walk* walk, i64 stripe) {
    Region s = region_of(walk, stripe);
    Gpu* gpu = walk->gpu;
    if (gpu && gpu->stage) {
        if (int error = copy_stripe(walk, stripe, false)) return error;
        s.center = gpu->stage - s.begin, s.plane_bytes = walk->stripe_bytes;
    }
    if (s.by_caller) walk->offered = s.plane(s.c_plane) + s.begin;
    if (gpu && gpu->kernel) {
        void* arguments[] = {&s, &gpu->chunk, &gpu->diverged, &gpu->distances};
        u32 blocks = (s.end - s.begin + gpu->chunk - 1) / gpu->chunk;
        int error = gpu->cuLaunchKernel(gpu->kernel, blocks, 1, 1, gpu->threads, 1, 1, 0,
                                        gpu->stream, arguments, nullptr);
        return error ? error : gpu->cuEventRecord(gpu->events[stripe % walk->in_flight], gpu->stream);
    }
    float distance = 0;
    int diverged = update_on_cpu(s, distance);
    walk->distance += distance;
    if (walk->diverged < 0) walk->diverged = diverged;
    return 0;
}

static int finish(Walk* walk, i64 stripe) {
    if (Gpu* gpu = walk->gpu) {
        int error = gpu->kernel ? gpu->cuEventSynchronize(gpu->events[stripe % walk->in_flight]) : 0;
        i64 op = walk->region.op;
        bool only_read = op == PULL || op == PULL_SHARED || op == TAKE_GRADIENT;
        if (error || !gpu->stage || only_read) return error;
        return copy_stripe(walk, stripe, true);
    }
    return 0;
}

// Gives up a pass. Nothing may still be writing when its locks go.
extern "C" void abandon(Walk* walk) {
    if (walk->gpu) walk->gpu->cuStreamSynchronize(walk->gpu->stream);
    for (i64 stripe = 0; stripe < walk->taken; ++stripe) drop(walk, stripe);
}

// Runs or resumes a pass. It returns false after a long wait for a lock, or with a stripe
// `offered`, and the caller must then call it again or abandon the pass. It returns true once the
// pass is over, perhaps with an `error`. `progress`, unless null, counts the stripes that are done.
//
// A lock is dropped once its stripe is done and the next is locked. Up to `in_flight` stripes are
// started before the oldest is waited for, which keeps a GPU busy.
extern "C" bool walk_stripes(Walk* walk, u32* progress) {
    int& error = walk->error;
    walk->offered = 0;
    if (Gpu* gpu = walk->gpu) {  // no lock is held through the rest of the backward pass
        error = gpu->cuCtxSetCurrent(gpu->context);
        if (!error) error = gpu->cuEventSynchronize(gpu->ready);
    }
    i64 count = (walk->size + walk->stripe_bytes - 1) / walk->stripe_bytes;
    while (!error && walk->done < count) {
        i64 next = walk->started, oldest = walk->done;
        if (next < count && next - oldest < walk->in_flight) {
            if (!take(walk, next)) return false;
            if (next > 0 && next == oldest) drop(walk, next - 1);
            error = start(walk, walk->started++);
            if (walk->offered && !error) return false;
        } else if (!(error = finish(walk, oldest))) {
            stamp(walk, oldest, &Stamps::done);
            if (++walk->done < next || walk->done == count) drop(walk, oldest);
            if (progress) publish(progress, walk->done);
        }
    }
    if (error) abandon(walk);
    return true;
}
