// DeepSeek-V4's steps stay on the device. test_deepseek4.py checks what they compute.
#include <doctest/doctest.h>

#include <algorithm>

#include "runtime/load.h"
#include "tests/models/tiny_deepseek4.h"

namespace tessera::test {
namespace {

bool ran(const Trace& trace, std::string_view op) {
  return std::ranges::any_of(trace.kernels,
                             [&](const std::string& kernel) { return kernel.starts_with(op); });
}

void check_steps(const ModelFiles& files, const std::string& name, const std::string& kernels) {
  std::vector<std::unique_ptr<Device>> owned;
  Device& device = *owned.emplace_back(open_device(name, {kernels, 2, true}));
  const LoadedModel model =
      load_model(files, std::move(owned),
                 {.pool_tokens = 512, .slots = 2, .step_tokens = 256, .early_exit = false});
  const std::vector<Token> tokens(140, 7);
  const std::vector<int32_t> pages = {0, 1, 2, 3, 4};
  int position = 0;
  const auto step = [&](int count, bool sample) {
    const StepSpan span{.position = position,
                        .tokens = std::span(tokens).first(count),
                        .pages = pages,
                        .sample = sample,
                        .window_pages = pages,
                        .phase = count == 1 ? Phase::kDecode : Phase::kPrefill};
    position += count;
    device.take_trace();
    model.runner->launch({&span, 1});
    const Trace trace = device.take_trace();
    for (const SampleResult& result : model.runner->collect().samples) CHECK(result.finite);
    return trace;
  };
  model.runner->start(0, {}, {});

  // Steps that run every layer and sample nothing have nothing at all to bring back.
  for (const int count : {140, 1}) {
    const Trace layers = step(count, false);
    for (const char* op : {"streams/", "attention/", "experts/"}) CHECK(ran(layers, op));
    CHECK(layers.downloads == 0);
    CHECK(layers.waits == 0);
  }
  // The others copy their sampled tokens, after the last layer. A decode step is captured as a
  // graph once.
  for (const int count : {140, 1, 1}) {
    const Trace sampled = step(count, true);
    CHECK(sampled.downloads == 1);
    CHECK(sampled.waits == 0);
  }
  device.take_trace();
  device.synchronize();
  CHECK(device.take_trace().waits == 1);
  const std::unique_ptr<Event> event = device.create_event(Timing::kOff);
  event->record();
  event->wait();
  CHECK(device.take_trace().waits == 1);
}

TEST_CASE("DeepSeek-V4's layers copy nothing to the host, and it waits for none of them") {
  const TinyDeepSeek model;
  const ModelFiles files = model.save();
  for (const std::string& device : device_names())
    for (const std::string& kernels : kernel_sets(device)) {
      CAPTURE(device);
      CAPTURE(kernels);
      check_steps(files, device, kernels);
    }
}

}  // namespace
}  // namespace tessera::test
