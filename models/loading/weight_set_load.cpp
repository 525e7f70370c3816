// What a WeightSet's weights take, and how they reach their devices.
#include <algorithm>
#include <cstring>

#include "kernels/device/gpu_backend.h"
#include "kernels/offload/offload.h"
#include "models/loading/progress.h"
#include "models/loading/quantiser.h"
#include "models/loading/weight_set.h"

namespace tessera {
namespace {

// FP8 weights become Q8_0, which takes as much of a GPU's memory, unless their GEMM can run on FP8
// matrix instructions.
TensorType without_fp8(TensorType type) {
  return type == TensorType::FP8 ? TensorType::Q8_0 : type;
}

bool keeps_fp8(const MatrixWeight& matrix, const Device& device) {
  return device.info().has_fp8 && !matrix.precise && !matrix.resident && !matrix.by_token &&
         matrix.blocks == 1 &&
         std::ranges::count(matrix.parts, TensorType::FP8, &HostMatrix::type) ==
             std::ssize(matrix.parts);
}

// Replaces the matrices by their conversions to `type`, which last until the quantiser's next use.
void convert(const std::vector<HostMatrix*>& places, TensorType type, Quantiser& quantiser) {
  std::vector<HostMatrix> given;
  given.reserve(places.size());
  for (const HostMatrix* place : places) given.push_back(*place);
  const std::vector<HostMatrix> converted = quantiser.convert(given, type);
  for (size_t i = 0; i < places.size(); ++i) *places[i] = converted[i];
}

// The bytes of `count` matrices that each stack `parts`, converted to `type`. A GPU joins
// neighbouring parts of one type.
size_t bytes_as(std::optional<TensorType> type, const std::vector<HostMatrix>& parts, int count,
                Layouts layouts) {
  std::vector<HostMatrix> runs;
  for (const HostMatrix& part : parts) {
    const TensorType own = type.value_or(without_fp8(part.type));
    if (runs.empty() || runs.back().type != own || layouts == Layouts::kOffloaded)
      runs.push_back({own, 0, part.cols});
    runs.back().rows += part.rows;
  }
  size_t total = 0;
  for (const HostMatrix& run : runs)
    total += layouts == Layouts::kGpu         ? gpu::loaded_bytes(run, count)
             : layouts == Layouts::kOffloaded ? offloaded_bytes(run) * count
                                              : run.bytes() * count;
  return total;
}

// A GPU gives a launch of its own to each few parts that end within a strip of 16 rows. So each
// such part is copied to `storage` with those that follow it.
std::vector<HostMatrix> join_ragged(const std::vector<HostMatrix>& parts,
                                    std::deque<std::vector<uint8_t>>& storage) {
  constexpr int kStripRows = 16;
  std::vector<HostMatrix> joined;
  for (const HostMatrix& part : parts) {
    if (joined.empty() || joined.back().type != part.type || joined.back().rows % kStripRows == 0) {
      joined.push_back(part);
      continue;
    }
    HostMatrix& last = joined.back();
    std::vector<uint8_t>& bytes = storage.emplace_back(last.data, last.data + last.bytes());
    bytes.insert(bytes.end(), part.data, part.data + part.bytes());
    last = {last.type, last.rows + part.rows, last.cols, bytes.data()};
  }
  return joined;
}

// It goes to `offload` if there is one.
void load_matrix(MatrixWeight& matrix, Device& device, Offload* offload, Quantiser& quantiser) {
  std::vector<HostMatrix> parts = matrix.parts;
  std::vector<uint8_t> derived, own_columns;
  if (matrix.derivation) {
    derived.resize(parts.front().bytes());
    matrix.derivation->write(matrix.derivation->source, derived.data());
    parts.front().data = derived.data();
  }
  if (matrix.is_row_parallel()) {
    HostMatrix& part = parts.front();
    own_columns =
        select_columns({part.type, part.rows, matrix.stored_cols, part.data}, matrix.inputs);
    part.data = own_columns.data();
  }
  const bool drops_fp8 = offload != nullptr || !keeps_fp8(matrix, device);
  std::vector<HostMatrix*> converted;
  for (HostMatrix& part : parts)
    if (matrix.convert || (drops_fp8 && part.type == TensorType::FP8)) converted.push_back(&part);
  convert(converted, matrix.convert.value_or(TensorType::Q8_0), quantiser);
  std::deque<std::vector<uint8_t>> joined;
  if (!matrix.gated && !matrix.by_token) parts = join_ragged(parts, joined);
  for (HostMatrix& part : parts) part.precise = matrix.precise;
  WeightLoader& loader = offload != nullptr ? static_cast<WeightLoader&>(*offload) : device;
  matrix.loaded = offload != nullptr && matrix.by_token ? offload->load_embedding(parts)
                  : matrix.gated      ? loader.load_gated(parts[0], parts[1], *matrix.gated)
                  : matrix.blocks > 1 ? loader.load_diagonal(parts[0], matrix.blocks)
                                      : loader.load_matrix(parts);
}

template <class T>
void load_arrays(std::deque<ArrayWeight<T>>& arrays, const Placement& placement,
                 const std::vector<Device*>& devices) {
  for (ArrayWeight<T>& array : arrays) {
    Device& device = *devices[placement.row_of(array.layer)];
    const size_t bytes = array.values.size() * sizeof(T);
    array.loaded = device.allocate(bytes);
    device.upload(array.loaded.get(), array.values.data(), bytes);
  }
}

}  // namespace

size_t WeightSet::bytes() const {
  size_t total = 0;
  for (const WeightSizes::Layer& layer : sizes().layers)
    total += layer.bytes + layer.expert_bytes * layer.experts.count;
  return total;
}

size_t WeightSet::bytes_per_token(bool drafter) const {
  size_t total = 0;
  for (const MatrixWeight& matrix : matrices_)
    if (matrix.of_drafter == drafter && !matrix.by_token)
      total += bytes_as(matrix.convert, matrix.parts, 1, Layouts::kFile);
  for (const ExpertWeight& experts : experts_)
    if (experts.of_drafter == drafter)
      total += experts.top_k * expert_bytes(experts, Layouts::kFile);
  return total;
}

size_t WeightSet::expert_bytes(const ExpertWeight& experts, Layouts layouts) const {
  const auto& [gate, up, down, biases] = experts.parts.front();
  const auto count = static_cast<int>(experts.parts.size());
  return (bytes_as(quantised_type(up.cols), {gate, up}, count, layouts) +
          bytes_as(quantised_type(down.cols), {down}, count, layouts)) /
         count;
}

// Every token reads all of an LM head, so of the tables only an untied embedding may go.
bool WeightSet::is_movable(const MatrixWeight& matrix) const {
  if (matrix.resident || matrix.of_drafter || matrix.blocks > 1) return false;
  const auto ties = [&](const MatrixWeight& other) { return other.tied_to == &matrix; };
  return !matrix.by_token || (matrix.layer < layer_ && std::ranges::none_of(matrices_, ties));
}

WeightSizes WeightSet::sizes(Layouts layouts) const {
  WeightSizes sizes{std::vector<WeightSizes::Layer>(layer_ + 1)};
  for (const MatrixWeight& matrix : matrices_) {
    WeightSizes::Layer& layer = sizes.layers[matrix.layer];
    const size_t bytes = bytes_as(matrix.convert, matrix.parts, 1, layouts);
    (matrix.tied_to != nullptr ? sizes.tied : layer.bytes) += bytes;
    if (!matrix.by_token && !matrix.of_drafter) layer.read_bytes += bytes;
    if (!is_movable(matrix)) continue;
    const Layouts offloaded = matrix.by_token ? Layouts::kGpu : Layouts::kOffloaded;
    sizes.movable.push_back({matrix.layer, bytes,
                             bytes_as(matrix.convert, matrix.parts, 1, offloaded),
                             matrix.by_token});
  }
  for (const ExpertWeight& experts : experts_) {
    WeightSizes::Layer& layer = sizes.layers[experts.layer];
    layer.bytes += std::span(experts.biases).size_bytes();
    const bool stay_together = experts.of_drafter || experts.is_shard();
    if (stay_together) layer.bytes += experts.held.count * expert_bytes(experts, layouts);
    if (experts.of_drafter) continue;
    const HostMatrix& down = experts.parts.front().down;
    layer.experts = {static_cast<int>(experts.parts.size()), experts.top_k, down.rows, down.cols};
    if (stay_together) continue;
    layer.expert_bytes = expert_bytes(experts, layouts);
    layer.offloaded_expert_bytes = expert_bytes(experts, Layouts::kOffloaded);
  }
  for (const VectorWeight& vector : vectors_)
    sizes.layers[vector.layer].bytes += std::span(vector.values).size_bytes();
  for (const TableWeight& table : tables_)
    sizes.layers[table.layer].bytes += std::span(table.values).size_bytes();
  return sizes;
}

ExpertShape WeightSizes::largest_experts() const {
  ExpertShape largest;
  for (const Layer& layer : layers) largest = covering(largest, layer.experts);
  return largest;
}

void WeightSet::load(const Placement& placement, std::span<const std::unique_ptr<Device>> devices,
                     int threads, Offload* offload) {
  std::vector<Device*> lent;
  for (const auto& device : devices) lent.push_back(device.get());
  load_on(placement, lent, threads, offload);
}

void WeightSet::load(Device& device, int threads) {
  load_on({.rows = {{device.info().name, {0, layer_ + 1}}}}, {&device}, threads, nullptr);
}

void WeightSet::load_on(const Placement& placement, const std::vector<Device*>& devices,
                        int threads, Offload* offload) {
  const auto repacks = [](const ModelFiles* files) {
    return &files->originals() != &files->tensors();
  };
  Quantiser quantiser(quantise_ || repacks(model_files_) || repacks(files_) ? threads : 1);
  LoadProgress progress(bytes());
  int movable = 0;
  for (MatrixWeight& matrix : matrices_) {
    const bool offloaded = is_movable(matrix) && placement.offloaded.matrices.contains(movable++);
    const int row = placement.row_of(matrix.layer);
    if (matrix.tied_to != nullptr && placement.row_of(matrix.tied_to->layer) == row) {
      matrix.loaded = matrix.tied_to->loaded;
    } else {
      for (const HostMatrix& part : matrix.parts)
        make_readable(matrix.derivation ? matrix.derivation->source : part, &quantiser.pool());
      load_matrix(matrix, *devices[row], offloaded ? offload : nullptr, quantiser);
      release_repacked();
    }
    if (matrix.tied_to == nullptr)
      progress.add(bytes_as(matrix.convert, matrix.parts, 1, Layouts::kFile));
  }
  for (ExpertWeight& experts : experts_) {
    std::vector<bool> held(experts.parts.size(), false);
    std::fill_n(held.begin() + experts.held.first, experts.held.count, true);
    if (!experts.of_drafter && placement.remote_experts(experts.layer) > 0) {
      held = placement.remote[experts.layer];
      experts.remote = load(experts, held, *devices.back(), quantiser);
      held.flip();
    }
    WeightLoader* loader = devices[placement.row_of(experts.layer)];
    if (!experts.of_drafter && placement.offloaded.expert_layers.contains(experts.layer))
      loader = offload;
    experts.loaded = load(experts, held, *loader, quantiser);
    release_repacked();
    progress.add(experts.held.count * expert_bytes(experts, Layouts::kFile));
  }
  load_arrays(vectors_, placement, devices);
  load_arrays(tables_, placement, devices);
  model_files_->require_unchanged();
  files_->require_unchanged();
  forget_files();
}

// The files may be closed once the weights have loaded. The shapes stay.
void WeightSet::forget_files() {
  files_ = model_files_ = nullptr;
  accounted_for_.clear();
  for (MatrixWeight& matrix : matrices_) {
    matrix.derivation.reset();
    for (HostMatrix& part : matrix.parts) part.data = nullptr;
  }
  for (ExpertWeight& experts : experts_)
    for (auto& [gate, up, down, biases] : experts.parts) gate.data = up.data = down.data = nullptr;
}

// See kernels/moe/expert_subset.h.
std::unique_ptr<Experts> WeightSet::load(const ExpertWeight& experts, const std::vector<bool>& held,
                                         WeightLoader& loader, Quantiser& quantiser) const {
  std::vector<HostExpert> parts = experts.parts;
  std::vector<HostMatrix*> places;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (HostMatrix* part : {&parts[i].gate, &parts[i].up, &parts[i].down}) {
      const TensorType type = quantised_type(part->cols).value_or(without_fp8(part->type));
      if (!held[i]) *part = {type, part->rows, part->cols};
      if (held[i]) make_readable(*part, &quantiser.pool());
      if (type != part->type) places.push_back(part);
    }
  }
  convert(places, quantise_.value_or(TensorType::Q8_0), quantiser);
  return loader.load_experts(parts, experts.top_k, experts.activation);
}

}  // namespace tessera
