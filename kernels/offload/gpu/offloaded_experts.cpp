#include "kernels/offload/gpu/offloaded_experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/gemm/gpu/outputs.h"
#include "kernels/moe/expert_subset.h"
#include "kernels/offload/gpu/copy_blocks.h"

namespace tessera::gpu {
namespace {

size_t total_bytes(std::span<const HostExpert> experts) {
  const auto& [gate, up, down, biases] = experts.front();
  return experts.size() * (offloaded_bytes(gate) + offloaded_bytes(up) + offloaded_bytes(down));
}

}  // namespace

OffloadedExperts::OffloadedExperts(cpu::CpuDevice& cpu, std::span<const HostExpert> experts,
                                   const GpuExperts& loaded)
    : HostWeight(cpu, total_bytes(experts)),
      layer_(loaded.relocated(loaded.gate_up.front().data, loaded.held)) {
  on_cpu_ = pack([&] { return cpu.load_experts(experts, shape().top_k, loaded.activation); });
  const auto& [gate, up, down, biases] = experts.front();
  add_parts(std::array{gate, up}, loaded.gate_up, loaded.interleaved());
  add_parts({&down, 1}, {&loaded.down, 1}, false);
}

void OffloadedExperts::start_cache(GpuDevice& device, uint8_t* memory, int slots, uint8_t* staging,
                                   const ExpertScratch& scratch) {
  scratch_ = scratch;
  cache_ = layer_->relocated(memory, slots);
  ExpertCacheState state{.owed = kWholeShare / 2};
  std::iota(state.held, state.held + slots, 0);
  state_ = device.allocate(sizeof state);
  device.upload(state_.get(), &state, sizeof state);
  host_held_ = device.allocate_host(sizeof state.held);
  std::copy_n(state.held, slots, held().begin());
  if (slots == 0) return;
  device.open_port()->fetch(staging, data(), slots * stride());
  make_tiles(device.stream(), parts_, {staging, stride()}, {slots}, cache_->segments(), nullptr);
}

void OffloadedExperts::run(const OffloadPass& pass, const MoeOp& op) {
  const auto& [for_router, router, x, experts, out, write] = op;
  if (!pass.streams) return share(pass, x.workspace, route_moe(pass.device, op), out, write);
  stream_layer(pass);
  pass.device.run(MoeOp{for_router, router, x, *layer_, out, write});
}

void OffloadedExperts::run(const OffloadPass& pass, const MoeExpertsOp& op) {
  const auto& [x, experts, routes, out, write, cached] = op;
  if (x.x.data != nullptr) pass.device.run(RmsNormOp{x});
  if (!pass.streams) return share(pass, x.workspace, routes, out, write);
  stream_layer(pass);
  pass.device.run(MoeExpertsOp{{.workspace = x.workspace}, *layer_, routes, out, write});
}

std::span<int32_t> OffloadedExperts::held() const {
  return {static_cast<int32_t*>(host_held_.get()), static_cast<size_t>(slots())};
}

std::vector<int32_t> OffloadedExperts::uncached() const {
  std::vector<int32_t> experts(shape().count);
  std::iota(experts.begin(), experts.end(), 0);
  for (const int32_t expert : held()) experts[expert] = kNoExpert;
  std::erase(experts, kNoExpert);
  return experts;
}

// The transfers are of like size, so that the link works on one while the card takes another.
std::vector<Transfer> OffloadedExperts::transfers(size_t buffer_bytes) const {
  const std::vector<int32_t> experts = uncached();
  std::vector<Transfer> all(std::max<size_t>(ceil_div(experts.size(), buffer_bytes / stride()), 1));
  for (size_t i = 0; i < experts.size(); ++i) {
    Transfer& runs = all[i * all.size() / experts.size()];
    if (runs.empty() || experts[i] != experts[i - 1] + 1)
      runs.emplace_back(data() + experts[i] * stride(), size_t{0});
    runs.back() = {runs.back().data(), runs.back().size() + stride()};
  }
  return all;
}

void OffloadedExperts::stream_layer(const OffloadPass& pass) {
  int arrived = -1;
  pass.streamer.receive(*this, [&](const Transfer& transfer, uint8_t* staged) {
    if (arrived < 0) {  // Only now is held() known to be up to date.
      ExpertMoves moves{};
      std::ranges::copy(uncached(), moves.fetched_to);
      std::ranges::copy(held(), moves.gathered_to);
      std::iota(moves.gathered, moves.gathered + slots(), 0);
      pass.device.upload(scratch_.moves, &moves, sizeof moves);
      gather(pass.device.stream(), {slots()});
      arrived = 0;
    }
    int count = 0;
    for (const auto run : transfer) count += static_cast<int>(run.size() / stride());
    make_tiles(pass.device.stream(), std::span(parts_).first(count > 0 ? parts_.size() : 0),
               {staged, stride()}, {count}, layer_->segments(),
               scratch_.moves->fetched_to + arrived);
    arrived += count;
  });
}

// From the cache's slots to their experts' places in the whole layer.
void OffloadedExperts::gather(Stream& stream, BlockCount count) const {
  const std::vector<Segment> from = cache_->segments(), to = layer_->segments();
  for (size_t i = 0; i < from.size() && slots() > 0; ++i)
    copy_blocks(stream, {to[i].data, to[i].bytes(), scratch_.moves->gathered_to},
                {from[i].data, from[i].bytes(), scratch_.moves->gathered}, count, to[i].bytes());
}

void OffloadedExperts::share(const OffloadPass& pass, Activations x, Routes routes, Tensor out,
                             Write write) {
  Stream& stream = pass.device.stream();
  ExpertMoves* moves = scratch_.moves;
  const auto fetched_share = static_cast<int>(std::lround(pass.link_share * kWholeShare));
  const bool bypass = fetched_share > 0 && routes.rows * routes.top_k > slots();
  const GpuExperts& tiles = bypass ? *layer_ : *cache_;
  look_up(stream, {.state = static_cast<ExpertCacheState*>(state_.get()),
                   .host_held = held().data(),
                   .experts = shape().count,
                   .slots = slots(),
                   .fetched_share = fetched_share,
                   .bypass = bypass,
                   .routes = routes,
                   .x = HalfRows::of(x),
                   .places = scratch_.places,
                   .moves = moves,
                   .mailbox = pass.mailbox,
                   .request = {pass.weight, x.rows, x.cols},
                   .counts = scratch_.counts,
                   .host_counts = scratch_.host_counts});
  if (fetched_share > 0) {
    const Blocks staged{pass.streamer.staging(), stride()};
    const BlockCount fetches{shape().count, &moves->fetches};
    copy_blocks(stream, staged, {mapped(), stride(), moves->fetched}, fetches, stride());
    if (bypass) gather(stream, {slots(), &moves->gathers});
    make_tiles(stream, parts_, staged, fetches, tiles.segments(), moves->fetched_to);
  }
  const int32_t* cached = std::exchange(routes.experts, scratch_.places);
  pass.device.run(MoeExpertsOp{{.workspace = x}, tiles, routes, out, write, cached});
  if (fetched_share < kWholeShare)
    collect(stream, pass.mailbox, HalfRows::of(x), 0, out.cols, plain_output(out, Write::kAdd));
}

void OffloadedExperts::answer(const CpuRequest& request, const Mailbox& box) {
  cpu_.run(MoeExpertsOp{{.workspace = {box.input, request.rows, request.cols}},
                        *on_cpu_,
                        {box.experts, box.weights, request.rows, shape().top_k},
                        {box.output, request.rows, request.cols}});
}

// About as many experts as the CPU gets of one token.
size_t OffloadedExperts::exercise(int rows, int round, const Mailbox& box) {
  const int top_k = shape().top_k, used = ceil_div(top_k, 2);
  for (int pair = 0; pair < rows * top_k; ++pair)
    box.experts[pair] =
        pair % top_k < used ? (round * used + pair % top_k) % shape().count : kNoExpert;
  answer({.rows = rows, .cols = shape().hidden_size}, box);
  return used * stride();
}

}  // namespace tessera::gpu
