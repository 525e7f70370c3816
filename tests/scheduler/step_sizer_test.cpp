// The budget of prefill beside a stream, on machines of several speeds.
#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

struct Machine {
  Rig rig{[] {
    RunnerLimits limits = kLimits;
    limits.busy_step_tokens = 1024;
    return limits;
  }()};
  Token next = 0;

  // The budget after a long prompt beside a stream.
  int budget(double step_seconds, double token_seconds) {
    rig.runner.seconds = [=](int rows) { return step_seconds + rows * token_seconds; };
    const Client& stream = rig.submit(counting(0, 3), 1000);
    rig.advance_until([&] { return stream.answered(); });
    const Client& prompt = rig.submit(counting(next += 10000, 8000), 1);
    rig.advance_until([&] { return prompt.answered(); });
    rig.cancel(stream);
    rig.finish();
    return rig.scheduler.stats().busy_step_tokens;
  }
};

TEST_CASE("the budget beside a stream is halved until a step is quick") {
  CHECK(Machine().budget(0.004, 33e-6) == 1024);
  CHECK(Machine().budget(0.02, 650e-6) == 256);
  CHECK(Machine().budget(0.02, 0.01) == 128);
}

TEST_CASE("the budget stays if smaller steps would be hardly quicker") {
  CHECK(Machine().budget(1, 100e-6) == 1024);
}

TEST_CASE("the budget recovers from a slow spell") {
  Machine machine;
  CHECK(machine.budget(0, 0.002) == 128);
  CHECK(machine.budget(0, 50e-6) == 1024);
}

}  // namespace
}  // namespace tessera::testing
