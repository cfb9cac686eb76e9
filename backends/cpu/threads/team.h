// The threads that help a calling thread.
//
// A caller offers its work to its helpers and starts on it at once. Afterwards it waits only for
// those that took it up. So a helper without a core delays nothing, where an OpenMP barrier spins
// for it through a whole time slice. Nor does the caller touch its own OpenMP pool, which hangs in
// a forked child.
//
// The helpers are still an OpenMP team, started from a thread of its own. They follow OMP_PLACES,
// and OpenMP counts them: while they and a host framework's threads outnumber the cores, it has the
// latter sleep between ops instead of spinning. A team that is left idle ends.
#pragma once

#include "absl/functional/function_ref.h"

namespace fuseline::cpu {

// Calls work(0), and work(i) on each helper i in [1, threads) that is ready before that returns. So
// `work` must take its tasks from a common store until none is left. The first exception interrupts
// the helpers, and is rethrown once they have all stopped.
void run_with_helpers(int threads, absl::FunctionRef<void(int)> work);

// Helpers spin for a while after their work. This puts them to sleep at once, which leaves the
// cores to another pool of threads.
void rest_helpers();

// Waits for another thread's work: by spinning at first, and then without the core. It polls for
// interrupts.
void wait_until(absl::FunctionRef<bool()> is_done);

}  // namespace fuseline::cpu
