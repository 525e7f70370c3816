// Prefill and decode rates, of llama-bench's tests on the engine that serves.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <limits>
#include <nlohmann/json.hpp>
#include <random>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "cli/commands/commands.h"
#include "cli/commands/observed_runner.h"
#include "cli/commands/run_request.h"
#include "cli/commands/statistics.h"
#include "kernels/device/timed_device.h"
#include "server/api/json.h"

namespace tessera::cli {
namespace {

using Timeline = std::vector<std::vector<StageTime>>;  // [step][stage]

// Either prefills a prompt or generates, after `depth` tokens that are not timed.
struct Test {
  int prompt = 0;
  int generated = 0;
  int depth = 0;
  int step_tokens = 0;  // 0: the device's default.
  int sequences = 1;
  bool pools = false;  // The model embeds or ranks, and `sequences` prompts are packed.

  // A request needs room for the token that it samples last.
  int length() const { return depth + prompt + generated + (pools ? 0 : 1); }

  std::string name() const {
    std::string name = prompt > 0 ? fmt::format("pp{}", prompt) : fmt::format("tg{}", generated);
    if (sequences > 1) name += fmt::format(" x{}", sequences);
    return depth > 0 ? fmt::format("{} @ d{}", name, depth) : name;
  }
};

struct Measurement {
  Test test;
  std::vector<double> rates;  // Tokens a second, over all sequences.
  Statistics rate;
  std::vector<OpTime> ops;  // Summed over the repetitions.
  Timeline timeline;        // Of the last one.
};

std::vector<Test> list_tests(const BenchOptions& options, const ModelSummary& model) {
  const bool pools = model.pooler.task != Task::kGenerate;
  std::vector<Test> tests;
  for (const int step : options.step_tokens.empty() ? std::vector{0} : options.step_tokens) {
    if (pools) {
      for (const int prompt : options.prompt_tokens)
        for (const int sequences : options.sequences)
          if (prompt > 0)
            tests.push_back({std::min(prompt, model.context), 0, 0, step, sequences, true});
      continue;
    }
    for (const int depth : options.depths) {
      for (const int prompt : options.prompt_tokens)
        if (prompt > 0) tests.push_back({prompt, 0, depth, step});
      for (const int generated : options.generated_tokens)
        for (const int sequences : options.sequences)
          if (generated > 0) tests.push_back({0, generated, depth, step, sequences});
    }
  }
  if (tests.empty()) throw std::runtime_error("there is nothing to measure: -p and -n are both 0");
  return tests;
}

// One runner serves all the tests, so it has room for the largest.
RunnerOptions sized_for(const std::vector<Test>& tests, RunnerOptions options, int context) {
  for (const Test& test : tests) {
    if (test.length() > context)
      throw std::runtime_error(fmt::format("{} needs {} tokens, but the model's context is {}",
                                           test.name(), test.length(), context));
    options.slots = std::max(options.slots, test.sequences);
    if (test.depth > 0)
      options.min_checkpoints = std::max(options.min_checkpoints, 2 * test.sequences);
    options.step_tokens = std::max(options.step_tokens, test.step_tokens);
    // With a page to spare for each, as admission wants.
    const int64_t pool = int64_t{test.sequences} * (test.length() + 2 * kPageTokens);
    options.pool_tokens = static_cast<int>(
        std::clamp<int64_t>(pool, options.pool_tokens, std::numeric_limits<int>::max()));
  }
  return options;
}

// One test, on an engine of its own, whose cache starts empty.
class Bench {
 public:
  Bench(Runner& runner, TimedDevice* timer, Test test)
      : test_(test),
        timer_(timer),
        runner_(runner,
                {.step_tokens = test.step_tokens, .on_step = [this](const StepResult& step) {
                   if (!step.stages.empty()) timeline_.push_back(step.stages);
                 }}) {
    test_.step_tokens = runner_.limits().step_tokens;
    for (int i = 0; i < test.sequences; ++i) histories_.push_back(with_random({}, test.depth));
  }

  Measurement measure(int repetitions) {
    run();  // Puts the histories in the cache, and captures graphs.
    run();  // Where the runs part, a model with state now has a checkpoint.
    take_ops();
    Measurement measurement{test_};
    for (int i = 0; i < repetitions; ++i) {
      timeline_.clear();
      measurement.rates.push_back(run());
      measurement.rate.add(measurement.rates.back());
    }
    measurement.ops = take_ops();
    measurement.timeline = timeline_;
    for (std::vector<StageTime>& step : measurement.timeline)
      for (StageTime& stage : step)
        stage = {stage.began - timeline_[0][0].began, stage.ended - timeline_[0][0].began};
    return measurement;
  }

 private:
  // Tokens a second. A decode test's prompt ends in one new token, which is its first decode step.
  double run() {
    Request request{.max_tokens = test_.pools ? 0 : std::max(test_.generated, 1)};
    for (const std::vector<Token>& history : histories_)
      request.prompts.push_back(with_random(history, std::max(test_.prompt, 1)));
    const std::vector<Update> updates = run_request(engine_, std::move(request));
    if (test_.pools)
      return test_.sequences * test_.prompt /
             std::chrono::duration<double>(updates.back().time -
                                           updates.front().beginning.value().submitted)
                 .count();
    if (test_.prompt > 0) {
      const Outcome& outcome = updates.back().outcome.value();
      return (test_.depth + test_.prompt - outcome.cached_tokens) / outcome.prompt_seconds;
    }
    // Part of a history may have been computed again, so the clock starts once all are decoding.
    const auto last_to_begin =
        std::ranges::find_if(updates | std::views::reverse,
                             [](const Update& update) { return update.beginning.has_value(); });
    const bool only_first_tokens = last_to_begin->outcome.has_value();
    const Clock::time_point start =
        only_first_tokens ? last_to_begin->beginning->submitted : last_to_begin->time;
    const auto tokens = only_first_tokens ? std::ssize(updates) : last_to_begin - updates.rbegin();
    return static_cast<double>(tokens) /
           std::chrono::duration<double>(updates.back().time - start).count();
  }

  std::vector<Token> with_random(std::vector<Token> tokens, int count) {
    std::uniform_int_distribution<Token> any(0, runner_.limits().vocab - 1);
    for (int i = 0; i < count; ++i) tokens.push_back(any(random_));
    return tokens;
  }

  std::vector<OpTime> take_ops() {
    return timer_ != nullptr ? timer_->take_times() : std::vector<OpTime>();
  }

  Test test_;
  TimedDevice* timer_;  // Null without --breakdown.
  std::mt19937 random_;
  std::vector<std::vector<Token>> histories_;  // The untimed tokens of each sequence.
  Timeline timeline_;
  ObservedRunner runner_;
  Engine engine_{runner_};
};

void print_row(const Measurement& m) {
  fmt::print("| {:<22} | {:>6} | {:>10.2f} ± {:<8.2f} |\n", m.test.name(), m.test.step_tokens,
             m.rate.mean(), m.rate.deviation());
  std::fflush(stdout);
}

void print_ops(const Measurement& m) {
  const auto runs = static_cast<double>(m.rates.size());
  double total = 0;
  for (const OpTime& op : m.ops) total += op.seconds;
  fmt::print("\n{}, -ub {}: {:.3f} ms in ops for each run\n\n", m.test.name(), m.test.step_tokens,
             1e3 * total / runs);
  fmt::print("| {:<28} | {:>7} | {:>10} | {:>10} | {:>6} |\n", "op", "calls", "ms", "µs a call",
             "share");
  fmt::print("| {0:-<28} | {0:-<6}: | {0:-<9}: | {0:-<9}: | {0:-<5}: |\n", "");
  for (const OpTime& op : m.ops) {
    const auto calls = static_cast<double>(op.calls);
    fmt::print("| {:<28} | {:>7.0f} | {:>10.3f} | {:>10.1f} | {:>5.1f}% |\n", op.op, calls / runs,
               1e3 * op.seconds / runs, 1e6 * op.seconds / calls, 100 * op.seconds / total);
  }
}

void print_timeline(const Measurement& m) {
  fmt::print("\n{}, -ub {}: when each stage began and ended, in ms\n\n", m.test.name(),
             m.test.step_tokens);
  for (size_t step = 0; step < m.timeline.size(); ++step) {
    fmt::print("step {:<4}", step);
    for (const auto [began, ended] : m.timeline[step])
      fmt::print("   {:>10.3f} to {:<10.3f}", 1e3 * began, 1e3 * ended);
    fmt::print("\n");
  }
}

// Where llama-bench has the same figure, the key is its own.
Json to_json(const Measurement& m, const std::string& model,
             const std::vector<DeviceInfo>& devices) {
  const auto each = [&](std::string DeviceInfo::* field) {
    return fmt::format("{}", fmt::join(devices | std::views::transform(field), ","));
  };
  Json row = {{"model", model},
              {"device", each(&DeviceInfo::name)},
              {"device_description", each(&DeviceInfo::description)},
              {"kernels", each(&DeviceInfo::kernels)},
              {"test", m.test.name()},
              {"n_prompt", m.test.prompt},
              {"n_gen", m.test.generated},
              {"n_depth", m.test.depth},
              {"n_ubatch", m.test.step_tokens},
              {"n_parallel", m.test.sequences},
              {"avg_ts", m.rate.mean()},
              {"stddev_ts", m.rate.deviation()},
              {"samples_ts", m.rates}};
  const auto runs = std::ssize(m.rates);
  for (const OpTime& op : m.ops)
    row["breakdown"].push_back({{"op", op.op},
                                {"calls", op.calls / runs},
                                {"seconds", op.seconds / static_cast<double>(runs)}});
  for (const std::vector<StageTime>& step : m.timeline) {
    Json stages = Json::array();
    for (const auto [began, ended] : step) stages.push_back({{"began", began}, {"ended", ended}});
    row["timeline"].push_back(std::move(stages));
  }
  return row;
}

}  // namespace

void bench(BenchOptions options) {
  RunnerOptions& asked = options.runner;
  choose_devices(asked);
  std::vector<std::unique_ptr<Device>> opened;
  TimedDevice* timer = nullptr;
  if (options.breakdown) {
    std::unique_ptr<TimedDevice> timed = time_ops(
        open_device(choose_device(asked.device),
                    {.kernels = asked.kernels, .threads = asked.threads, .cap = asked.cap_of(0)}));
    timer = timed.get();
    opened.push_back(std::move(timed));
  }
  const ModelFiles files = options.model.open(asked.rope);
  const ModelSummary summary = summarise_model(files, {.pooler = asked.pooler});
  const std::vector<Test> tests = list_tests(options, summary);
  const LoadedModel model =
      load_model(files, std::move(opened), sized_for(tests, asked, summary.context));
  for (const std::string& line : model.description) spdlog::info("{}", line);
  if (options.breakdown) spdlog::warn("timing each op lowers the rates");

  if (!options.json)
    fmt::print("| {1:<22} | {2:>6} | {3:>21} |\n| {0:-<22} | {0:-<5}: | {0:-<20}: |\n", "", "test",
               "ub", "tokens/s");
  std::vector<Measurement> measurements;
  for (const Test& test : tests) {
    measurements.push_back(Bench(*model.runner, timer, test).measure(options.repetitions));
    if (!options.json) print_row(measurements.back());
  }

  if (options.json) {
    Json rows = Json::array();
    for (const Measurement& m : measurements)
      rows.push_back(to_json(m, options.model.name(), model.devices));
    fmt::print("{}\n", dump(rows, 2));
    return;
  }
  if (options.breakdown) std::ranges::for_each(measurements, print_ops);
  if (asked.time_stages) std::ranges::for_each(measurements, print_timeline);
}

}  // namespace tessera::cli
