#include "graph/fork.h"

#include <pthread.h>

namespace fuseline {
namespace {

// Guards read it and `fork` writes it. Writers come first, or busy threads could starve a fork.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t fork_gate = kOpenGate;

thread_local int held_guards = 0;

// The child's thread has a new id, so it cannot unlock the gate.
[[maybe_unused]] const int kGateHandlers =
    pthread_atfork([] { pthread_rwlock_wrlock(&fork_gate); },
                   [] { pthread_rwlock_unlock(&fork_gate); }, [] { fork_gate = kOpenGate; });

}  // namespace

bool ForkGuard::is_held() { return held_guards > 0; }

void ForkGuard::enter() {
  if (held_guards++ == 0) pthread_rwlock_rdlock(&fork_gate);
}

void ForkGuard::leave() {
  if (--held_guards == 0) pthread_rwlock_unlock(&fork_gate);
}

}  // namespace fuseline
