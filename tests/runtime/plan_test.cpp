#include "runtime/placement/plan.h"

#include <doctest/doctest.h>

#include <array>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "tests/weights/scratch.h"

namespace tessera::test {
namespace {

using doctest::Contains;

constexpr size_t kGiB = size_t{1} << 30;
constexpr int kLayers = 40;
constexpr int kExperts = 8;

struct Figures {
  size_t gibibytes = 0;
  double speed = 1;
  bool integrated = false;
};

// Forty layers of 1 GiB.
struct Scene {
  explicit Scene(bool experts = false) {
    const WeightSizes::Layer dense{kGiB, kGiB};
    const WeightSizes::Layer sparse{kGiB / 9, kGiB / 9, {kExperts, 2, 64, 64}, kGiB / 9};
    sizes.layers.assign(kLayers, experts ? sparse : dense);
  }

  // An embedding of 1 GiB, and of each dense layer a matrix of a half and one of a quarter.
  void make_offloadable() {
    sizes.layers.front().bytes += kGiB;
    sizes.movable = {{0, kGiB, kGiB, true}};
    for (int index = 0; index < kLayers; ++index) {
      WeightSizes::Layer& layer = sizes.layers[index];
      layer.offloaded_expert_bytes = layer.expert_bytes;
      for (const size_t bytes : {kGiB / 4, kGiB / 2})
        if (layer.experts.count == 0) sizes.movable.push_back({index, bytes, bytes});
    }
    devices.erase("b");
  }

  Placement plan(const RunnerOptions& options = {}) const {
    Machine machine{
        .free_memory = [&](const auto& name) { return devices.at(name).gibibytes * kGiB; },
        .speed = [&](const auto& name) { return devices.at(name).speed; },
        .is_integrated = [&](const auto& name) { return devices.at(name).integrated; }};
    for (const auto& [name, figures] : devices)
      if (name != "cpu") machine.devices.push_back(name);
    machine.devices.emplace_back("cpu");
    put_main_gpu_first(machine.devices, options);
    const auto ruler = open_device("cpu", {.threads = 1});
    return plan_placement({shape, sizes, gpu_sizes.value_or(sizes), *ruler}, options, machine,
                          counts);
  }

  // Each device with its number of layers, then the number of experts on the second.
  doctest::String outline(const RunnerOptions& options = {}) const {
    const Placement placement = plan(options);
    std::string text;
    int remote = 0;
    for (const auto& [device, layers] : placement.rows)
      text += device + "=" + std::to_string(layers.count()) + " ";
    for (int layer = 0; layer < kLayers; ++layer) remote += placement.remote_experts(layer);
    return (text + std::to_string(remote)).c_str();
  }

  doctest::String refusal(const RunnerOptions& options = {}) const {
    return refusal_of([&] { plan(options); });
  }

  ModelShape shape{.vocab = 1000,
                   .context = 4096,
                   .attention = {{8, 1, 64}},
                   .layers = std::vector<LayerShape>(kLayers)};
  WeightSizes sizes;
  std::optional<WeightSizes> gpu_sizes;
  RoutingCounts counts;
  std::map<std::string, Figures> devices = {{"a", {48, 9}}, {"b", {48, 9}}, {"cpu", {64, 1}}};
};

TEST_CASE("plan: three devices share the layers by -ts, by speed or by memory") {
  Scene scene;
  scene.devices["c"] = {48, 18};
  CHECK(scene.outline({.device = "a,b,c"}) == "a=10 b=10 c=20 0");
  CHECK(scene.outline({.shares = {2, 1, 1}}) == "a=20 b=10 c=10 0");
  CHECK(scene.outline({.shares = {1, 0, 3}}) == "a=10 c=30 0");
  scene.devices["c"].gibibytes = 12;
  CHECK(scene.outline({.device = "a,b,c"}) == "a=18 b=18 c=4 0");
  CHECK(scene.refusal({.device = "a,b,c", .shares = {1, 1, 2}}) == Contains("does not fit"));
}

TEST_CASE("plan: one device if the model fits, then two GPUs, then the CPU") {
  Scene scene;
  CHECK(scene.outline() == "a=40 0");
  scene.devices["a"].gibibytes = 24;
  CHECK(scene.outline() == "b=40 0");
  scene.devices["b"].gibibytes = 24;
  CHECK(scene.outline() == "a=20 b=20 0");
  scene.devices["b"].gibibytes = 8;
  CHECK(scene.outline() == "a=22 cpu=18 0");
}

TEST_CASE("plan: every card takes part, unless one holds the whole context") {
  Scene scene;
  scene.shape.context = 1 << 20;  // 10 GiB.
  CHECK(scene.outline() == "a=20 b=20 0");
  CHECK(scene.outline({.pool_tokens = 65536}) == "a=40 0");
  CHECK(scene.outline({.pool_tokens = 65536, .main_gpu = 1}) == "b=40 0");
  CHECK(scene.outline({.split = SplitMode::kNone}) == "a=40 0");
  CHECK(scene.refusal({.main_gpu = 2}) == Contains("-mg 2 names no GPU"));

  scene.devices["b"].gibibytes = 8;  // An even split would leave it no KV cache.
  CHECK(scene.outline() == "a=35 b=5 0");
  scene.devices = {{"a", {16, 9}}, {"b", {0, 9}}, {"c", {16, 9}}, {"d", {16, 9}}, {"cpu", {1, 1}}};
  CHECK(scene.outline() == "a=13 c=14 d=13 0");
}

TEST_CASE("plan: an integrated GPU takes only what the discrete ones cannot hold") {
  Scene scene;
  scene.devices["a"] = {96, 3, true};
  CHECK(scene.outline() == "b=40 0");
  scene.devices["b"].gibibytes = 24;
  CHECK(scene.outline() == "b=22 a=18 0");
}

TEST_CASE("plan: further cards hold whole layers, and the first offloads the rest") {
  Scene scene(true);
  scene.make_offloadable();
  scene.devices = {{"a", {16, 9}}, {"b", {16, 9}}, {"cpu", {64, 1}}};
  CHECK(scene.outline() == "a=28 b=12 0");
  CHECK(scene.plan().offloaded.expert_layers.size() == 28);
  CHECK(scene.outline({.cpu_expert_layers = 32}) == "a=32 b=8 0");
  CHECK(scene.outline({.device = "b,a", .cpu_expert_layers = 32}) == "b=32 a=8 0");
  CHECK(scene.outline({.split = SplitMode::kNone}) == "a=40 0");
}

TEST_CASE("plan: a tensor split's shares go by -ts, by speed or by memory") {
  constexpr SplitMode kTensor = SplitMode::kTensor;
  Scene scene;
  scene.devices["c"] = {48, 18};
  CHECK(scene.plan({.split = kTensor}).shares == std::vector<double>{9, 9, 18});
  CHECK(scene.outline({.split = kTensor, .tensor_parallel = 2}) == "a=40 b=40 0");
  CHECK(scene.outline({.split = kTensor, .shares = {1, 0, 3}}) == "a=40 c=40 0");
  scene.devices["c"].gibibytes = 12;
  const std::vector<double> shares = scene.plan({.split = kTensor}).shares;
  CHECK(shares[0] == 4 * shares[2]);
  CHECK(scene.refusal({.split = kTensor, .tensor_parallel = 4}) == Contains("are a, b, c"));
  CHECK(scene.refusal({.device = "a,cpu", .split = kTensor}) == Contains("a GPU and the CPU"));
  CHECK(scene.refusal({.split = kTensor, .gpu_layers = 9}) == Contains("leave out -ngl"));
  CHECK(!scene.plan({.device = "a", .split = kTensor}).splits_tensors());
}

TEST_CASE("plan: a GPU needs memory for its own weight layouts") {
  Scene scene;
  scene.devices = {{"a", {41, 9}}, {"cpu", {41, 1}}};
  CHECK(scene.outline({.device = "a"}) == "a=40 0");
  scene.gpu_sizes = WeightSizes{std::vector(kLayers, WeightSizes::Layer{kGiB + kGiB / 16})};
  CHECK(scene.refusal({.device = "a"}) == Contains("does not fit on a"));
  CHECK(scene.outline({.device = "cpu"}) == "cpu=40 0");
}

TEST_CASE("plan: the KV cache gets the working memory that a lowered step does not need") {
  const ModelShape shape{.vocab = 1000,
                         .context = 1 << 20,
                         .attention = {{32, 32, 512, 1024}, {32, 4, 512}},
                         .layers = {{}, {}, {}, {}, {.attention = 1}},
                         .residual_width = 1 << 15};
  const WeightSizes sizes{std::vector<WeightSizes::Layer>(5)};
  const auto ruler = open_device("cpu", {.threads = 1});
  const Footprint model(shape, sizes, sizes, *ruler);
  const auto fit = [&](int step_tokens) {
    return model.fit({{{"a", {0, 5}}}}, {.slots = 1, .step_tokens = step_tokens},
                     std::array{4 * kGiB});
  };
  const RunnerLimits lowered = fit(0);
  CHECK(lowered.step_tokens < 4096);
  CHECK(lowered.pages == fit(lowered.step_tokens).pages);
}

TEST_CASE("plan: layers go by speed as far as memory allows") {
  Scene scene;
  scene.devices["b"].speed = 3;
  CHECK(scene.outline({.device = "a,b"}) == "a=30 b=10 0");
  scene.devices["a"].gibibytes = 16;
  CHECK(scene.outline({.device = "a,b"}) == "a=14 b=26 0");
  scene.devices["b"].gibibytes = 26;  // Too little for any margin.
  CHECK(scene.outline({.device = "a,b"}) == "a=15 b=25 0");
}

TEST_CASE("plan: llama-server's flags") {
  const Scene dense;
  const Scene sparse(true);
  CHECK(dense.outline({.shares = {3, 1}}) == "a=30 b=10 0");
  CHECK(dense.outline({.shares = {0, 1}}) == "b=40 0");
  CHECK(dense.outline({.device = "a,b", .split = SplitMode::kNone}) == "a=40 0");
  CHECK(dense.outline({.gpu_layers = 12}) == "a=12 cpu=28 0");
  CHECK(dense.outline({.gpu_layers = 0}) == "cpu=40 0");
  CHECK(dense.outline({.gpu_layers = kLayers}) == "a=40 0");
  CHECK(dense.outline({.device = "cpu", .gpu_layers = 12}) == "cpu=40 0");
  CHECK(dense.outline({.cpu_expert_layers = 5}) == "a=40 0");
  CHECK(sparse.outline({.gpu_layers = 99, .cpu_expert_layers = 5}) == "a=40 cpu=0 40");
  CHECK(sparse.plan({.cpu_expert_layers = 5}).remote_experts(4) == kExperts);
  CHECK(sparse.refusal({.device = "a,cpu", .gpu_layers = 9, .cpu_expert_layers = 5}) ==
        Contains("cannot go with"));
  CHECK(dense.refusal({.device = "a,b", .gpu_layers = 9}) == Contains("CPU the second device"));
}

TEST_CASE("plan: a much slower device gets only experts, and the least used") {
  Scene scene(true);
  CHECK(scene.outline({.device = "a,b"}) == "a=20 b=20 0");
  scene.devices["b"].speed = 3;
  CHECK(scene.outline({.device = "a,b"}) == "a=40 b=0 80");
  for (int layer = 0; layer < kLayers; ++layer)
    CHECK(scene.plan({.device = "a,b"}).remote_experts(layer) == 2);

  scene.counts.assign(kLayers, {1, 1, 30, 1, 1, 1, 3, 2});
  const std::vector<bool> remote = {true, true, false, true, true, true, true, true};
  CHECK(scene.plan({.device = "a,b"}).remote[7] == remote);

  scene.counts.clear();
  scene.devices = {{"a", {16, 9}}, {"cpu", {64, 1}}};
  const Placement spilled = scene.plan();
  CHECK(spilled.rows.back().device == "cpu");
  CHECK(spilled.remote_experts(0) == 5);
}

TEST_CASE("plan: no cut separates a layer from the KV cache that it reads") {
  Scene scene;
  for (int layer = 24; layer < kLayers; ++layer)
    scene.shape.layers[layer].reads_layer = layer % 2 == 0 ? 22 : 23;
  CHECK(scene.outline({.shares = {3, 1}}) == "a=22 b=18 0");
  CHECK(scene.outline({.gpu_layers = 30}) == "a=22 cpu=18 0");
}

TEST_CASE("plan: a dense model offloads its embedding, and then its largest matrices evenly") {
  Scene scene;
  scene.make_offloadable();
  const RunnerOptions sized{.pool_tokens = 4096};
  CHECK(scene.plan(sized).offloaded.empty());

  scene.devices["a"].gibibytes = 42;  // All would fit, but not with a GiB for the desktop.
  CHECK(scene.plan(sized).offloaded.matrices == std::set{0});
  CHECK(scene.plan({.gpu_layers = 99}).offloaded.empty());
  CHECK(scene.plan({.fit_target_mib = 0}).offloaded.empty());
  CHECK(scene.plan({.gpu_memory = {42 * kGiB}}).offloaded.empty());

  scene.devices["a"].gibibytes = 34;
  const Offloaded offloaded = scene.plan(sized).offloaded;
  CHECK(scene.outline(sized) == "a=40 0");
  CHECK(offloaded.matrices.size() == 1 + 19);  // With 2 GiB to pass through.
  int last_layer = 0;
  for (const int index : offloaded.matrices) {
    const WeightSizes::Movable& matrix = scene.sizes.movable[index];
    CHECK(matrix.bytes >= kGiB / 2);
    CHECK(matrix.layer - std::exchange(last_layer, matrix.layer) <= 3);
  }
  CHECK(scene.plan().offloaded.matrices.size() > offloaded.matrices.size());
  CHECK(scene.plan({.device = "a"}).offloaded.matrices == scene.plan().offloaded.matrices);
  CHECK(scene.refusal({.fit = false}) == Contains("does not fit on a:"));
  CHECK(scene.plan({.device = "a,cpu"}).offloaded.empty());

  scene.devices["a"].gibibytes = 8;  // Too little for what cannot be offloaded.
  CHECK(scene.plan().rows.back().device == "cpu");
}

TEST_CASE("plan: an MoE offloads its experts, and caches them in the VRAM that is left") {
  Scene scene(true);
  scene.make_offloadable();
  const RunnerOptions sized{.pool_tokens = 4096};
  const auto gibibytes = [](size_t bytes) { return static_cast<double>(bytes) / kGiB; };
  scene.devices["a"].gibibytes = 16;
  CHECK(scene.plan(sized).offloaded.expert_layers.size() == kLayers);
  // Less the desktop's GiB, the other weights, two layers of experts and the headroom.
  CHECK(gibibytes(scene.plan(sized).offloaded.expert_cache) ==
        doctest::Approx(16 - 1 - 40 / 9.0 - 16 / 9.0 - 0.3).epsilon(0.02));

  scene.devices["cpu"].gibibytes = 30;
  CHECK(scene.plan(sized).offloaded.expert_layers.size() == 31);
  scene.devices = {{"a", {40, 9}}, {"cpu", {64, 1}}};
  CHECK(scene.plan(sized).offloaded.expert_layers.size() == 16);
}

TEST_CASE("plan: a model with windows keeps its whole step beside the expert cache") {
  Scene scene(true);
  scene.make_offloadable();
  scene.shape.attention = {{8, 1, 512, 128}};
  scene.devices["a"].gibibytes = 16;
  const RunnerOptions capped{.pool_tokens = 4096, .slots = 1, .gpu_memory = {16 * kGiB}};
  const auto ruler = open_device("cpu", {.threads = 1});
  const Footprint model(scene.shape, scene.sizes, scene.sizes, *ruler);
  CHECK(model.fit(scene.plan(capped), capped, std::array{16 * kGiB}).step_tokens == 4096);
}

TEST_CASE("plan: -ngl, --n-cpu-moe and -ot name what is offloaded, and combine") {
  Scene sparse(true);
  sparse.make_offloadable();
  const RunnerOptions all{.gpu_layers = 38, .cpu_expert_layers = 2, .overridden_experts = {7}};
  CHECK(sparse.outline(all) == "a=40 0");
  CHECK(sparse.plan(all).offloaded.expert_layers == std::set{0, 1, 7, 38, 39});
  CHECK(sparse.outline({.device = "a,cpu", .overridden_experts = {7}}) == "a=40 cpu=0 8");

  Scene dense;
  dense.make_offloadable();
  CHECK(dense.plan({.gpu_layers = 39}).offloaded.matrices == std::set{0, 79, 80});
  CHECK(dense.outline({.gpu_layers = 0}) == "cpu=40 0");
}

TEST_CASE("plan: if nothing fits, it says how much is missing and what would help") {
  Scene scene;
  scene.devices = {{"a", {16, 9}}, {"cpu", {16, 1}}};
  CHECK(scene.refusal() == Contains("does not fit on a and cpu: 8.2"));
  CHECK(scene.refusal() == Contains("smaller quantisation"));
  CHECK(scene.refusal({.gpu_layers = 99}) == Contains("let the CPU take a part"));
  CHECK(scene.refusal({.gpu_layers = 30}) == Contains("let tessera choose"));
}

}  // namespace
}  // namespace tessera::test
