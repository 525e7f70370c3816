#include "models/step/step.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "kernels/collective/rank_group.h"
#include "models/layers/host_table.h"
#include "models/step/cache_memory.h"
#include "models/step/step_batches.h"
#include "models/step/workspace.h"

namespace tessera {
namespace {

Tensor tensor_in(const Buffer& buffer, int rows, int cols) {
  return {static_cast<float*>(buffer.get()), rows, cols};
}

bool same(Tensor a, Tensor b) { return a.data == b.data && a.rows == b.rows && a.cols == b.cols; }

HeadTransform on_device(const HeadWeights& heads) {
  return {.bias = address_of(heads.bias),
          .q_norm = heads.q_norm.on_device(),
          .k_norm = heads.k_norm.on_device(),
          .v_norm = heads.v_norm.on_device(),
          .frequencies = address_of(heads.frequencies),
          .pairs = heads.pairs,
          .rope_gain = heads.rope_gain,
          .unrotated = heads.unrotated,
          .sections = heads.sections};
}

}  // namespace

Step::Step(Device& device, const ModelShape& shape, const Workspace& workspace,
           StepBatches& batches, const CacheMemory& cache, const StepInputs& inputs)
    : device_(device),
      shape_(shape),
      workspace_(workspace),
      batches_(batches),
      cache_(cache),
      inputs_(inputs),
      residuals_made_(inputs.target_hidden.data == workspace.residuals.front().get() ? 1 : 0) {}

// Ops.

Tensor Step::embed(const MatrixWeight& table, float scale) {
  const Tensor x = embed(table, scale, new_residual(table.loaded->cols()));
  if (inputs_.place_images) inputs_.place_images(x);
  return x;
}

Tensor Step::embed(const MatrixWeight& table, float scale, Tensor out) {
  if (table.token_cuts.empty()) {
    device().run(EmbedOp{*table.loaded, tokens(), chosen(), scale, out});
    return out;
  }
  device().run(EmbedOp{*table.loaded, tokens(), chosen(), scale,
                       rank()->scratch(out.rows, out.cols), table.token_cuts[rank()->index()]});
  rank()->all_reduce(out, Write::kStore, phase());
  return out;
}

Tensor Step::host_rows(const HostTable& table) const {
  const auto index = std::ranges::find(shape_.host_tables, &table) - shape_.host_tables.begin();
  if (table.layer() != layer_ || narrowed_) throw std::logic_error("those rows were not gathered");
  return tensor_in(workspace_.host_rows.at(index), rows(), table.gathered_cols());
}

Normed Step::rms_norm(Tensor x, const NormWeight& norm) {
  return {x, norm.on_device(), new_activations(x.rows, x.cols)};
}

Tensor Step::project(const Normed& x, const MatrixWeight& w) {
  return project(x, w, tensor_in(workspace_.projection, x.x.rows, w.loaded->rows()));
}

Tensor Step::project(Tensor x, const MatrixWeight& w) { return project(rms_norm(x, {}), w); }

Tensor Step::project(Activations x, const MatrixWeight& w) {
  return project(x, w, tensor_in(workspace_.branch, x.rows, w.loaded->rows()));
}

Tensor Step::project(const Normed& x, const MatrixWeight& w, Tensor out) {
  if (w.is_row_parallel()) {
    device().run(RmsNormOp{x});
    return project(x.workspace, w, out);
  }
  w.token_cuts.empty() ? multiply(x, w, out) : gather_logits(x, w, out);
  return out;
}

void Step::multiply(const Normed& x, const MatrixWeight& w, Tensor out) {
  if (normalise_after_projection(x)) return device_.run(GemmOp{x.workspace, *w.loaded, out});
  // A GEMM that fused the deferred sum would overwrite its own input.
  if (out.data == pending_.sum.branch.data || out.data == pending_.sum.stream.data) flush();
  device_.run(NormGemmOp{fused(x), *w.loaded, out});
}

// `out` may stop short of the vocabulary, and so before this rank's part of it.
void Step::gather_logits(const Normed& x, const MatrixWeight& w, Tensor out) {
  std::vector<int> cuts = w.token_cuts;
  for (int& cut : cuts) cut = std::min(cut, out.cols);
  const int own = cuts[rank()->index() + 1] - cuts[rank()->index()];
  own > 0 ? multiply(x, w, rank()->scratch(out.rows, own)) : flush();
  rank()->all_gather(cuts, out);
}

Tensor Step::project(Tensor x, const MatrixWeight& w, Tensor out) {
  return project(rms_norm(x, {}), w, out);
}

Tensor Step::project(Activations x, const MatrixWeight& w, Tensor out) {
  flush();
  const GemmOp gemm{x, *w.loaded, out};
  w.is_row_parallel() ? rank()->all_reduce(gemm, phase()) : device_.run(gemm);
  return out;
}

void Step::add_projection(Tensor sum, Activations x, const MatrixWeight& w) {
  flush();
  const GemmOp gemm{x, *w.loaded, sum, Write::kAdd};
  if (w.is_row_parallel()) return rank()->all_reduce(gemm, phase());
  projection_.emplace(gemm);
  // A lone row's norm is fused into the GEMM after it. Without logits, no op may follow.
  if (sum.rows == 1 || inputs_.phase != Phase::kDecode || inputs_.needed == 0) flush();
}

Tensor Step::add_normed(Tensor x, Tensor branch, const NormWeight& norm, float scale) {
  flush();
  pending_ = {{x, branch, norm.on_device(), scale}, new_residual(x.cols)};
  return pending_.out;
}

Tensor Step::add_normed(Tensor x, Tensor branch, const NormWeight& norm, float scale, Tensor out) {
  device().run(AddNormedOp{{x, branch, norm.on_device(), scale}, out});
  return out;
}

Activations Step::gated_linear(const Normed& x, const MatrixWeight& w) {
  const Activations out = new_activations(x.workspace.rows, w.loaded->rows());
  if (normalise_after_projection(x))
    device_.run(GatedGemmOp{x.workspace, *w.loaded, out});
  else
    device_.run(NormGatedGemmOp{fused(x), *w.loaded, out});
  return out;
}

Activations Step::activate(Tensor gate, Slice up, Activation activation) {
  const Activations out = new_activations(gate.rows, gate.cols);
  device().run(ActivateOp{gate, up, activation, out});
  return out;
}

Activations Step::rotate_and_cache(Slice qkv, const HeadWeights& heads) {
  const HeadShape shape = shape_.attention[attention_index()];
  const Activations queries = new_activations(qkv.rows, shape.heads * shape.size);
  device().run(RopeCacheOp{qkv, on_device(heads), batch(), cache(), queries});
  return queries;
}

Activations Step::attention(Activations queries, const AttentionOptions& options) {
  const Activations out = new_activations(queries.rows, queries.cols);
  device().run(AttentionOp{queries, options, batch(), cache(), out});
  return out;
}

Activations Step::rotate_and_attend(Slice qkv, const HeadWeights& heads,
                                    const AttentionOptions& options) {
  if (!output_is_needed()) {
    rotate_and_cache(qkv, heads);
    return {};
  }
  const HeadShape shape = shape_.attention[attention_index()];
  const Activations queries = new_activations(qkv.rows, shape.heads * shape.size);
  const Activations out = new_activations(queries.rows, queries.cols);
  device().run(RopeAttentionOp{qkv, on_device(heads), options, batch(), cache(), queries, out});
  return out;
}

Tensor Step::logits(const Normed& x, const MatrixWeight& w) {
  return project(x, w, new_logits(x.x.rows));
}

Tensor Step::soft_cap(Tensor x, float cap) {
  device().run(SoftCapOp{x, cap});
  return x;
}

// The early exit.

Tensor Step::needed_rows(Tensor x) {
  if (layer_ < inputs_.exit_layer || inputs_.needed == 0) return x;
  take_exit();
  if (rows() == inputs_.needed) return x;
  gather_carried();
  return leave_layers(x);
}

void Step::gather_carried() {
  for (size_t i = 0; i < workspace_.carried.size(); ++i) {
    const int cols = shape_.carried_widths[i];
    device().run(GatherRowsOp{tensor_in(workspace_.carried[i].all, inputs_.rows, cols),
                              inputs_.needed_rows,
                              tensor_in(workspace_.carried[i].needed, inputs_.needed, cols)});
  }
}

// The needed rows get the same bits as without a drafter, so they take the exit all the same.
Tensor Step::needed_rows(Tensor x, const std::function<void(Tensor)>& finish) {
  const bool all_alike = rows() == inputs_.needed && inputs_.phase == inputs_.exit_phase;
  if (!inputs_.keeps_hidden || layer_ < inputs_.exit_layer || all_alike) return needed_rows(x);
  const Tensor needed{new_residual(x.cols).data, inputs_.needed, x.cols};
  device().run(GatherRowsOp{x, inputs_.needed_rows, needed});
  gather_carried();
  finish(finished_ = x);
  take_exit();
  narrowed_ = true;
  return needed;
}

Tensor Step::leave_layers(Tensor x) {
  take_exit();
  if (rows() == inputs_.needed && !inputs_.block) return x;
  narrowed_ = true;
  const Tensor out = new_residual(x.cols);
  device().run(GatherRowsOp{x, inputs_.needed_rows, out});
  return out;
}

Tensor Step::mean_rows(Tensor x) {
  narrowed_ = true;
  const Tensor out = new_residual(x.cols);
  device().run(MeanPoolOp{x, batch(), out});
  return out;
}

void Step::take_exit() {
  if (std::exchange(exited_, true)) return;
  // A deferred sum belongs to the earlier phase, so no later GEMM may fuse it.
  if (inputs_.exit_phase != inputs_.phase) device().set_phase(inputs_.exit_phase);
  batches_.keep_needed();
}

// What a drafter reads.

void Step::enter_layer(int index, Tensor x) {
  layer_ = index;
  if (!shape_.taps) return;
  for (int first = 0; const int tapped : shape_.drafter->role.taps) {
    if (tapped == index) device().run(CopyColumnsOp{x, {}, carried(*shape_.taps), first});
    first += x.cols;
  }
}

Tensor Step::hidden(Tensor x) const {
  if (!shape_.taps) return finished_.data != nullptr ? finished_ : x;
  const int index = shape_.taps->index;
  return tensor_in(workspace_.carried[index].all, inputs_.rows, shape_.carried_widths[index]);
}

const int32_t* Step::target_rows() const {
  return inputs_.target_hidden.rows < inputs_.rows ? inputs_.needed_rows : nullptr;
}

// Memory.

Tensor Step::tensor(WorkspaceId id, int cols) const {
  return {static_cast<float*>(memory(id)), rows(), cols};
}

Activations Step::activations(WorkspaceId id, int cols) const { return {memory(id), rows(), cols}; }

void* Step::memory(WorkspaceId id) const { return workspace_.family_buffers.at(id.index).get(); }

Tensor Step::carried(Carried value) const {
  const auto& [all, needed] = workspace_.carried.at(value.index);
  return tensor_in(narrowed_ ? needed : all, rows(), shape_.carried_widths[value.index]);
}

Tensor Step::new_residual(int cols) {
  const auto& buffers = workspace_.residuals;
  return tensor_in(buffers[residuals_made_++ % buffers.size()], rows(), cols);
}

Tensor Step::new_projection(int cols) const {
  return tensor_in(workspace_.projection, rows(), cols);
}

Tensor Step::new_branch(int cols) const { return tensor_in(workspace_.branch, rows(), cols); }

Tensor Step::new_logits(int rows) const {
  return tensor_in(workspace_.logits, rows, inputs_.vocab);
}

Activations Step::new_activations(int rows, int cols) {
  const auto& buffers = workspace_.activation_buffers;
  return {buffers[activations_made_++ % buffers.size()].get(), rows, cols};
}

// For layers that run ops themselves.

Device& Step::device() {
  flush();
  return device_;
}

Normed Step::fused(Normed x) {
  if (same(x.x, pending_.out)) x.from = std::exchange(pending_, {}).sum;
  flush();
  return x;
}

bool Step::normalise_after_projection(const Normed& x) {
  if (!projection_ || !same(x.x, projection_->out)) return false;
  projection_->then = x;
  flush();
  return true;
}

void Step::flush() {
  if (projection_) device_.run(*projection_);
  projection_.reset();
  if (pending_.out.data != nullptr) device_.run(AddNormedOp{pending_.sum, pending_.out});
  pending_ = {};
}

BatchLimits Step::limits() const { return workspace_.limits; }

const Batch& Step::batch() const { return batches_.of(attention_index()); }

KvLayer Step::cache() const {
  const std::optional<int> borrowed = shape_.layers[layer_].reads_target_layer;
  return (borrowed ? inputs_.target_cache->layer(*borrowed) : cache_.layer(layer_)).keys;
}

KvLayer Step::compressed(int index) const { return cache_.layer(layer_).compressed.at(index); }
StateLayer Step::state(int layer) const { return cache_.layer(layer).state; }

}  // namespace tessera
