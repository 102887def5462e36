// The team of threads that share out each op's work.
//
// A forward pass has hundreds of ops, and most take microseconds. With a barrier after each, it would wait hundreds of
// times for any thread whose core something else has taken, such as the daemon's event loop or a client. So the
// *leader*, which is the thread that runs the graph, waits only for work that another thread has begun.
//
// An op is a range of items, such as a matmul's panels. Each thread gets an equal, contiguous share, so that it reads
// the weights in order. It takes items from the front of its own share. When that is empty, it takes them from the back
// of the others'. A thread that is slow or absent thus does less, and the leader alone can finish any op.
//
// The threads are OpenMP's, so that the kernel and stock never have two sets of them competing for the cores.

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kernel.h"

#define MAX_THREADS 256
// A thread that waits first spins, for some tens of microseconds. It then offers its core to any thread that needs it.
#define SPINS 1000
// If the leader still waits after this many offers, it sleeps. The system then moves a waiting thread to its core.
#define YIELDS 500
#define SLEEP_US 50

#ifdef __aarch64__
#define PAUSE() __asm__ volatile("yield")
#else
#define PAUSE() __builtin_ia32_pause()
#endif

// The items of one share that nobody has taken. Both ends are in one word, so that they change together.
struct share {
    _Alignas(CACHE_LINE) _Atomic uint64_t range;
};

static uint64_t make_range(uint64_t first, uint64_t end) { return end << 32 | first; }

struct team {
    int threads;
    // The current op. A thread may read these only while it holds items, because until then the op cannot end.
    work_function *work;
    const void *job;
    _Atomic int64_t grain;
    // This counts the ops, and is -1 once the team is to stop.
    _Alignas(CACHE_LINE) _Atomic int64_t ops;
    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
    struct share shares[MAX_THREADS];
};

// The team that this thread leads, if any.
static _Thread_local struct team *own_team;

// Works on items until none is left to take.
static void take_items(struct team *team, int thread) {
    int64_t finished = 0;
    for (int offset = 0; offset < team->threads; offset++) {
        _Atomic uint64_t *range = &team->shares[(thread + offset) % team->threads].range;
        while (true) {
            uint64_t seen = *range;
            int64_t first = (uint32_t)seen, end = seen >> 32, grain = team->grain;
            if (first == end) break;
            // A thief takes more at once, so that it reads a stretch of memory and seldom meets the share's owner.
            int64_t count = MIN(end - first, MAX(MAX(1, grain), offset ? (end - first) / 4 : 0));
            int64_t taken = offset ? end - count : first;
            uint64_t rest = offset ? make_range(first, taken) : make_range(first + count, end);
            if (!atomic_compare_exchange_weak(range, &seen, rest)) continue;
            team->work(team->job, taken, taken + count, thread);
            finished += count;
        }
    }
    if (finished) team->unfinished -= finished;
}

static void follow(struct team *team, int thread) {
    for (int64_t last_op = 0, waits = 0, op; (op = team->ops) >= 0; waits++)
        if (op != last_op) {
            last_op = op;
            waits = 0;
            take_items(team, thread);
        } else if (waits < SPINS) PAUSE();
        else sched_yield();
}

void with_team(int threads, void (*lead)(void *), void *argument) {
    if (own_team || threads == 1) {
        lead(argument);
        return;
    }
    struct team team;
    team.threads = MIN(threads, MAX_THREADS);
    atomic_init(&team.ops, 0);
    atomic_init(&team.grain, 1);
    for (int thread = 0; thread < team.threads; thread++) atomic_init(&team.shares[thread].range, 0);
    omp_set_max_active_levels(1);  // Any stock op that the leader runs must not start a team of its own.
#pragma omp parallel num_threads(team.threads)
    if (omp_get_thread_num()) follow(&team, omp_get_thread_num());
    else {
        own_team = &team;
        lead(argument);
        own_team = NULL;
        team.ops = -1;
    }
}

int team_size(void) { return own_team ? own_team->threads : 1; }

void in_parallel(work_function *work, const void *job, int64_t items, int64_t grain) {
    struct team *team = own_team;
    if (!team || items <= grain) {
        work(job, 0, items, 0);
        return;
    }
    team->work = work;
    team->job = job;
    atomic_store_explicit(&team->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&team->unfinished, items, memory_order_relaxed);
    for (int thread = 0; thread < team->threads; thread++) {
        uint64_t range = make_range(items * thread / team->threads, items * (thread + 1) / team->threads);
        atomic_store_explicit(&team->shares[thread].range, range, memory_order_release);
    }
    team->ops++;
    take_items(team, 0);
    for (int64_t waits = 0; team->unfinished; waits++)
        if (waits < SPINS) PAUSE();
        else if (waits < SPINS + YIELDS) sched_yield();
        else usleep(SLEEP_US);
}
