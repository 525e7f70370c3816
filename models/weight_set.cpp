#include "models/weight_set.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "models/quantiser.h"
#include "weights/file.h"

namespace tessera {

WeightSet::WeightSet(const ModelFiles& files, std::optional<TensorType> quantise)
    : files_(&files), quantise_(quantise) {
  const auto found = std::ranges::find_if(files.tensors(), is_quantised, &StoredTensor::type);
  if (quantise && found != files.tensors().end())
    refuse(files.path(),
           "the model is already quantised (tensor {} is {}), so leave out --quantize",
           quote(found->name), traits_of(found->type).name);
}

bool WeightSet::has(const Name& name) const {
  return files_->find(name.in(files_->format())) != nullptr;
}

const StoredTensor& WeightSet::require(const Name& name) const {
  const std::string& spelling = name.in(files_->format());
  const StoredTensor* tensor = files_->find(spelling);
  if (tensor == nullptr) refuse(files_->path(), "tensor {} is missing", quote(spelling));
  return *tensor;
}

int WeightSet::rows_of(const Name& name) const {
  const std::vector<int64_t>& shape = require(name).shape;
  return shape.empty() ? 1 : static_cast<int>(shape.front());
}

bool WeightSet::identical(const Name& a, const Name& b) const {
  const StoredTensor& first = require(a);
  const StoredTensor& second = require(b);
  return first.type == second.type && first.shape == second.shape &&
         std::memcmp(first.data, second.data, first.bytes) == 0;
}

HostMatrix WeightSet::take(const Name& name, const std::vector<int64_t>& shape) {
  const StoredTensor& tensor = require(name);
  if (tensor.shape != shape)
    refuse(files_->path(), "tensor {} has the shape {}, but the model's settings call for {}",
           quote(tensor.name), tensor.shape, shape);
  accounted_for_.insert(&tensor);
  const auto rows = static_cast<int>(tensor.elements() / shape.back());
  return {tensor.type, rows, static_cast<int>(shape.back()), tensor.data};
}

const MatrixWeight* WeightSet::matrix(int inputs, const std::vector<Part>& stacked) {
  MatrixWeight& weight = matrices_.emplace_back(MatrixWeight{.layer = layer_});
  for (const Part& part : stacked) weight.parts.push_back(take(part.name, {part.outputs, inputs}));
  if (quantise_ && inputs % traits_of(*quantise_).block_weights == 0) weight.quantise = quantise_;
  return &weight;
}

const MatrixWeight* WeightSet::gated_matrix(int inputs, const Part& gate, const Part& up) {
  const MatrixWeight* weight = matrix(inputs, {gate, up});
  matrices_.back().gated = true;
  return weight;
}

const MatrixWeight* WeightSet::token_matrix(int inputs, const Part& part) {
  const MatrixWeight* weight = matrix(inputs, {part});
  if (weight->quantise) matrices_.back().quantise = TensorType::Q8_0;
  return weight;
}

std::vector<float> WeightSet::read_vector(const Part& part) {
  const HostMatrix stored = take(part.name, {part.outputs});
  std::vector<float> values(stored.cols);
  decode_row(stored, 0, values.data());
  return values;
}

const VectorWeight* WeightSet::vector(const std::vector<Part>& joined) {
  std::vector<float> values;
  for (const Part& part : joined) {
    const std::vector<float> more = read_vector(part);
    values.insert(values.end(), more.begin(), more.end());
  }
  learned_vector_values_ += std::ssize(values);
  return constant(std::move(values));
}

const VectorWeight* WeightSet::constant(std::vector<float> values) {
  return &vectors_.emplace_back(VectorWeight{.layer = layer_, .values = std::move(values)});
}

void WeightSet::skip(const Name& name) {
  if (has(name)) accounted_for_.insert(&require(name));
}

void WeightSet::refuse_leftovers() const {
  for (const StoredTensor& tensor : files_->tensors())
    if (!accounted_for_.contains(&tensor))
      refuse(files_->path(), "tensor {} belongs to a variant of the model that is not supported",
             quote(tensor.name));
}

int64_t WeightSet::parameters() const {
  int64_t total = 0;
  for (const MatrixWeight& matrix : matrices_)
    for (const HostMatrix& part : matrix.parts) total += int64_t{part.rows} * part.cols;
  return total + learned_vector_values_;
}

size_t WeightSet::bytes() const {
  size_t total = 0;
  for (const MatrixWeight& matrix : matrices_)
    for (const HostMatrix& part : matrix.parts)
      total += HostMatrix{matrix.quantise.value_or(part.type), part.rows, part.cols}.bytes();
  for (const VectorWeight& vector : vectors_) total += vector.values.size() * sizeof(float);
  return total;
}

void WeightSet::load(const Placement& placement, int threads) {
  Quantiser quantiser(quantise_ ? threads : 1);
  for (MatrixWeight& matrix : matrices_) {
    Device& device = placement.device_of(matrix.layer);
    const std::vector<HostMatrix> parts =
        matrix.quantise ? quantiser.convert(matrix.parts, *matrix.quantise) : matrix.parts;
    matrix.loaded =
        matrix.gated ? device.load_gated(parts[0], parts[1], {}) : device.load_matrix(parts);
  }
  for (VectorWeight& vector : vectors_) {
    Device& device = placement.device_of(vector.layer);
    const size_t bytes = vector.values.size() * sizeof(float);
    vector.loaded = device.allocate(bytes);
    device.upload(vector.loaded.get(), vector.values.data(), bytes);
  }
}

}  // namespace tessera
