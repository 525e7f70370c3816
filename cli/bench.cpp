// Prefill and decode rates, measured as llama-bench measures them.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <utility>

#include "cli/commands.h"
#include "cli/driver.h"
#include "cli/statistics.h"
#include "kernels/timed_device.h"
#include "server/json.h"

namespace tessera::cli {
namespace {

// Either reads a prompt or generates, after `depth` tokens that are not timed.
struct Test {
  int prompt = 0;
  int generated = 0;
  int depth = 0;
  int step_tokens = 0;  // 0: the device's default.
  int sequences = 1;

  int length() const { return depth + prompt + generated; }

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

std::vector<Test> list_tests(const BenchOptions& options) {
  std::vector<Test> tests;
  for (const int step : options.step_tokens.empty() ? std::vector{0} : options.step_tokens) {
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
    if (test.depth > 0) options.least_saves = std::max(options.least_saves, test.sequences);
    options.step_tokens = std::max(options.step_tokens, test.step_tokens);
    options.pool_tokens =
        std::max(options.pool_tokens, Driver::pool_tokens(test.sequences, test.length()));
  }
  return options;
}

class Bench {
 public:
  Bench(Runner& runner, TimedDevice* timer) : runner_(runner), timer_(timer) {}

  Measurement measure(Test test, int repetitions) {
    if (test.step_tokens == 0) test.step_tokens = runner_.limits().step_tokens;
    Driver driver(runner_, test.sequences, test.length(), test.step_tokens);
    for (int sequence = 0; sequence < test.sequences; ++sequence)
      driver.prefill_and_save(sequence, random_tokens(test.depth));
    driver.finish();
    run(driver, test);  // Warms caches up, and records graphs.
    take_ops();

    Measurement measurement{test};
    for (int i = 0; i < repetitions; ++i) {
      measurement.rates.push_back(run(driver, test));
      measurement.rate.add(measurement.rates.back());
      measurement.timeline = driver.timeline();
    }
    measurement.ops = take_ops();
    return measurement;
  }

 private:
  // Every run starts again at the test's depth, and writes over the last one's cache.
  double run(Driver& driver, const Test& test) {
    const std::vector<Token> prompt = random_tokens(test.prompt);
    const Token first = random_tokens(1).front();
    driver.rewind();
    const auto start = std::chrono::steady_clock::now();
    driver.prefill(0, test.depth, prompt, true);
    driver.decode(test.depth, first, test.generated);
    driver.finish();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    return (test.prompt + test.generated * test.sequences) / took.count();
  }

  std::vector<Token> random_tokens(int count) {
    std::uniform_int_distribution<Token> any(0, runner_.limits().vocab - 1);
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = any(random_);
    return tokens;
  }

  std::vector<OpTime> take_ops() {
    return timer_ != nullptr ? timer_->take_times() : std::vector<OpTime>();
  }

  Runner& runner_;
  TimedDevice* timer_;  // Null without --breakdown.
  std::mt19937 random_;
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
    return devices.size() == 1 ? devices[0].*field : devices[0].*field + "," + devices[1].*field;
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
  const std::vector<Test> tests = list_tests(options);
  RunnerOptions& asked = options.runner;
  choose_devices(asked);
  std::vector<std::unique_ptr<Device>> opened;
  TimedDevice* timer = nullptr;
  if (options.breakdown) {
    std::unique_ptr<TimedDevice> timed = time_ops(open_device(
        choose_device(asked.device), {.kernels = asked.kernels, .threads = asked.threads}));
    timer = timed.get();
    opened.push_back(std::move(timed));
  }
  const ModelFiles files = options.model.open(asked.rope);
  const LoadedModel model =
      load_model(files, std::move(opened), sized_for(tests, asked, summarise_model(files).context));
  for (const std::string& line : model.description) spdlog::info("{}", line);
  if (options.breakdown) spdlog::warn("timing each op lowers the rates");

  if (!options.json)
    fmt::print("| {1:<22} | {2:>6} | {3:>21} |\n| {0:-<22} | {0:-<5}: | {0:-<20}: |\n", "", "test",
               "ub", "tokens/s");
  Bench bench(*model.runner, timer);
  std::vector<Measurement> measurements;
  for (const Test& test : tests) {
    measurements.push_back(bench.measure(test, options.repetitions));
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
