#include "models/weight_set.h"

#include <fmt/ranges.h>

#include <cstring>

#include "weights/file.h"

namespace tessera {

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
  return &weight;
}

const MatrixWeight* WeightSet::gated_matrix(int inputs, const Part& gate, const Part& up) {
  const MatrixWeight* weight = matrix(inputs, {gate, up});
  matrices_.back().gated = true;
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
    for (const HostMatrix& part : matrix.parts) total += part.bytes();
  for (const VectorWeight& vector : vectors_) total += vector.values.size() * sizeof(float);
  return total;
}

void WeightSet::load(const Placement& placement) {
  for (MatrixWeight& matrix : matrices_) {
    Device& device = placement.device_of(matrix.layer);
    matrix.loaded = matrix.gated ? device.load_gated(matrix.parts[0], matrix.parts[1])
                                 : device.load_matrix(matrix.parts);
  }
  for (VectorWeight& vector : vectors_) {
    Device& device = placement.device_of(vector.layer);
    const size_t bytes = vector.values.size() * sizeof(float);
    vector.loaded = device.allocate(bytes);
    device.upload(vector.loaded.get(), vector.values.data(), bytes);
  }
}

}  // namespace tessera
