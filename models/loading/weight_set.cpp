#include "models/loading/weight_set.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "models/layers/host_table.h"
#include "weights/file.h"

namespace tessera {

WeightSet::WeightSet(const ModelFiles& files, std::optional<TensorType> quantise, Shard shard)
    : files_(&files), model_files_(&files), quantise_(quantise), shard_(std::move(shard)) {
  refuse_quantised();
}

void WeightSet::refuse_quantised() const {
  if (!quantise_) return;
  const auto found = std::ranges::find_if(files_->tensors(), is_quantised, &StoredTensor::type);
  if (found != files_->tensors().end())
    refuse(files_->path(),
           "the model is already quantised (tensor {} is {}), so leave out --quantize",
           quote(found->name), found->source.empty() ? traits_of(found->type).name : found->source);
}

void WeightSet::begin_drafter(const ModelFiles& files) {
  files_ = &files;
  reads_drafter_ = true;
  refuse_quantised();
}

// Vocabularies differ only in the unused tokens that pad them, so any rows will do for those.
void WeightSet::resize_drafter_vocabulary(int vocab) {
  for (MatrixWeight& matrix : matrices_) {
    if (!matrix.of_drafter || !matrix.by_token) continue;
    const HostMatrix table = matrix.parts.front();
    matrix.parts = {some_rows(table, 0, std::min(vocab, table.rows))};
    if (const int missing = vocab - table.rows; missing > 0)
      matrix.parts.push_back(some_rows(table, table.rows - missing, missing));
  }
}

bool WeightSet::has(const Name& name) const {
  return files_->find(name.in(files_->format())) != nullptr;
}

bool WeightSet::has_any(const Name& prefix) const {
  const std::string& start = prefix.in(files_->format());
  const auto matches = [&](const StoredTensor& tensor) { return tensor.name.starts_with(start); };
  return !start.empty() && std::ranges::any_of(files_->tensors(), matches);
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
  if (first.data == nullptr) throw NotDownloaded();
  return first.source.empty() && second.source.empty() && first.type == second.type &&
         first.shape == second.shape && std::memcmp(first.data, second.data, first.bytes) == 0;
}

const StoredTensor& WeightSet::claim(const Name& name, const std::vector<int64_t>& shape) {
  const StoredTensor& tensor = require(name);
  if (tensor.shape != shape)
    refuse(files_->path(), "tensor {} has the shape {}, but the model's settings call for {}",
           quote(tensor.name), tensor.shape, shape);
  if (tensor.data == nullptr) throw NotDownloaded();
  accounted_for_.insert(&tensor);
  return tensor;
}

HostMatrix WeightSet::take(const Name& name, const std::vector<int64_t>& shape) {
  const StoredTensor& tensor = claim(name, shape);
  if (tensor.type == TensorType::I32)
    refuse(files_->path(), "tensor {} holds integers, not weights", quote(tensor.name));
  const auto rows = static_cast<int>(tensor.elements() / shape.back());
  return {tensor.type, rows, static_cast<int>(shape.back()), tensor.data};
}

std::vector<HostMatrix> WeightSet::take_parts(int inputs, const std::vector<Part>& parts,
                                              const Name& merged) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.outputs;
  const bool separate = !has(merged);
  const HostMatrix all = separate ? HostMatrix{} : take(merged, {total, inputs});
  std::vector<HostMatrix> found;
  for (int first = 0; const Part& part : parts) {
    found.push_back(separate ? take(part.name, {part.outputs, inputs})
                             : some_rows(all, first, static_cast<int>(part.outputs)));
    first += found.back().rows;
  }
  return found;
}

void WeightSet::make_readable(const HostMatrix& matrix, cpu::ThreadPool* pool) const {
  for (const ModelFiles* files : {model_files_, files_}) files->repack(matrix.data, pool);
}

void WeightSet::release_repacked() const {
  for (const ModelFiles* files : {model_files_, files_}) files->release_repacked();
}

std::optional<TensorType> WeightSet::quantised_type(int inputs) const {
  return quantise_ && inputs % traits_of(*quantise_).block_weights == 0 ? quantise_ : std::nullopt;
}

const MatrixWeight* WeightSet::matrix(int inputs, const std::vector<Part>& stacked) {
  return stack(take_parts(inputs, stacked, {}));
}

const MatrixWeight* WeightSet::stack(std::vector<HostMatrix> parts) {
  const std::optional<TensorType> convert = quantised_type(parts.front().cols);
  return &matrices_.emplace_back(MatrixWeight{.layer = layer_,
                                              .parts = std::move(parts),
                                              .convert = convert,
                                              .of_drafter = reads_drafter_});
}

const MatrixWeight* WeightSet::gated_matrix(int inputs, const Part& gate, const Part& up,
                                            Activation activation) {
  return gated_stack(take_parts(inputs, {gate, up}, {}), activation);
}

const MatrixWeight* WeightSet::gated_stack(std::vector<HostMatrix> gate_and_up,
                                           Activation activation) {
  const MatrixWeight* weight = stack(std::move(gate_and_up));
  matrices_.back().gated = activation;
  return weight;
}

const MatrixWeight* WeightSet::diagonal_matrix(int inputs, const Part& part, int blocks) {
  return diagonal_stack(take(part.name, {part.outputs, inputs}), blocks);
}

const MatrixWeight* WeightSet::diagonal_stack(HostMatrix rows, int blocks,
                                              std::optional<Derivation> derivation) {
  const MatrixWeight* weight = stack({rows});
  matrices_.back().blocks = blocks;
  matrices_.back().derivation = std::move(derivation);
  return weight;
}

const MatrixWeight* WeightSet::precise_matrix(int inputs, const std::vector<Part>& stacked) {
  return precise_stack(take_parts(inputs, stacked, {}));
}

const MatrixWeight* WeightSet::precise_stack(std::vector<HostMatrix> parts) {
  const MatrixWeight* weight = stack(std::move(parts));
  matrices_.back().precise = true;
  return weight;
}

const MatrixWeight* WeightSet::float_matrix(int inputs, const std::vector<Part>& stacked) {
  const MatrixWeight* weight = matrix(inputs, stacked);
  const bool decode = std::ranges::any_of(weight->parts, is_quantised, &HostMatrix::type);
  matrices_.back().convert = decode ? std::optional(TensorType::F32) : std::nullopt;
  return resident(weight);
}

const MatrixWeight* WeightSet::resident(const MatrixWeight* matrix) {
  for (MatrixWeight& own : matrices_) own.resident |= &own == matrix;
  return matrix;
}

const MatrixWeight* WeightSet::token_matrix(int inputs, const Part& part) {
  const MatrixWeight* weight = matrix(inputs, {part});
  if (weight->convert) matrices_.back().convert = TensorType::Q8_0;
  matrices_.back().by_token = true;
  return weight;
}

const MatrixWeight* WeightSet::tied_to(const MatrixWeight& embedding) {
  MatrixWeight& weight = matrices_.emplace_back(embedding);
  weight.layer = layer_;
  weight.tied_to = &embedding;
  weight.of_drafter = reads_drafter_;
  return &weight;
}

const ExpertWeight* WeightSet::experts(std::vector<HostExpert> parts, int top_k,
                                       Activation activation, std::vector<float> biases) {
  const Columns held = shard_.part_or_all(static_cast<int>(parts.size()), 1);
  ExpertWeight& own = experts_.emplace_back(
      ExpertWeight{layer_, std::move(parts), top_k, activation, reads_drafter_, held});
  own.biases = std::move(biases);
  learned_vector_values_ += std::ssize(own.biases);
  for (size_t i = 0; i < own.parts.size() && !own.biases.empty(); ++i)
    own.parts[i].biases = &own.biases[own.biases.size() / own.parts.size() * i];
  return &own;
}

const HostTable* WeightSet::host_table(const std::vector<Name>& stacked, int cols,
                                       const RowRule& rule) {
  std::vector<HostMatrix> parts;
  // The table maps its files again, so that closing the first mapping frees the other weights'
  // pages.
  std::vector<MappedFile> own;
  std::map<const MappedFile*, const uint8_t*> own_start;
  for (const Name& name : stacked) {
    HostMatrix& part = parts.emplace_back(take(name, {rows_of(name), cols}));
    if (const StoredTensor& tensor = require(name); !tensor.source.empty())
      refuse(files_->path(), "tensor {} is read from its file while serving, so it cannot be {}",
             quote(tensor.name), tensor.source);
    const MappedFile& file = files_->file_of(require(name));
    const uint8_t*& start = own_start[&file];
    if (start == nullptr) start = own.emplace_back(file.map_again()).bytes().data();
    part.data = start + (part.data - file.bytes().data());
  }
  host_tables_.push_back(
      std::make_shared<HostTable>(layer_, std::move(parts), rule, std::move(own)));
  return host_tables_.back().get();
}

std::vector<float> WeightSet::read_array(const Name& name, const std::vector<int64_t>& shape) {
  const HostMatrix stored = take(name, shape);
  make_readable(stored);
  const size_t cols = stored.cols;
  std::vector<float> values(stored.rows * cols);
  for (int row = 0; row < stored.rows; ++row) decode_row(stored, row, &values[row * cols]);
  return values;
}

std::vector<float> WeightSet::read_vector(const Part& part) {
  return read_array(part.name, {part.outputs});
}

std::vector<int64_t> WeightSet::read_integers(const Part& part) {
  if (require(part.name).type != TensorType::I32)
    refuse(files_->path(), "tensor {} must be I64", quote(require(part.name).name));
  const StoredTensor& tensor = claim(part.name, {part.outputs, 2});  // As pairs of words.
  std::vector<int64_t> values(part.outputs);
  std::memcpy(values.data(), tensor.data, tensor.bytes);
  return values;
}

const VectorWeight* WeightSet::array(const Name& name, const std::vector<int64_t>& shape) {
  return learned(read_array(name, shape));
}

const TableWeight* WeightSet::table(const Name& name, const std::vector<int64_t>& shape,
                                    int count) {
  const bool wide = require(name).shape.size() > shape.size();  // I64, as pairs of words.
  std::vector<int64_t> stored_shape = shape;
  if (wide) stored_shape.push_back(2);
  const StoredTensor& tensor = claim(name, stored_shape);
  if (tensor.type != TensorType::I32)
    refuse(files_->path(), "tensor {} must be I32, not {}", quote(tensor.name),
           traits_of(tensor.type).name);
  const size_t size = wide ? sizeof(int64_t) : sizeof(int32_t);
  std::vector<int32_t> values(tensor.bytes / size);
  for (size_t i = 0; i < values.size(); ++i) {
    int64_t whole = 0;
    std::memcpy(&whole, tensor.data + i * size, size);
    values[i] = static_cast<int32_t>(whole);
    if (const int64_t index = wide ? whole : values[i]; index < 0 || index >= count)
      refuse(files_->path(), "tensor {} holds the index {}, outside 0 to {}", quote(tensor.name),
             index, count - 1);
  }
  return constant_table(std::move(values));
}

const TableWeight* WeightSet::constant_table(std::vector<int32_t> values) {
  return &tables_.emplace_back(TableWeight{.layer = layer_, .values = std::move(values)});
}

const VectorWeight* WeightSet::vector(const std::vector<Part>& joined) {
  std::vector<float> values;
  for (const Part& part : joined) {
    const std::vector<float> more = read_vector(part);
    values.insert(values.end(), more.begin(), more.end());
  }
  return learned(std::move(values));
}

const VectorWeight* WeightSet::learned(std::vector<float> values) {
  learned_vector_values_ += std::ssize(values);
  return constant(std::move(values));
}

const VectorWeight* WeightSet::constant(std::vector<float> values) {
  return &vectors_.emplace_back(VectorWeight{.layer = layer_, .values = std::move(values)});
}

void WeightSet::skip(const Name& name) {
  if (has(name)) accounted_for_.insert(&require(name));
}

void WeightSet::skip_all(const Name& prefix) {
  const std::string& start = prefix.in(files_->format());
  for (const StoredTensor& tensor : files_->tensors())
    if (!start.empty() && tensor.name.starts_with(start)) accounted_for_.insert(&tensor);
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
    for (const HostMatrix& part : matrix.parts)
      total += matrix.tied_to == nullptr ? int64_t{part.rows} * part.cols : 0;
  for (const ExpertWeight& experts : experts_)
    for (const HostExpert& part : experts.parts)
      total += (int64_t{2} * part.up.rows + part.down.cols) * part.up.cols;
  return total + learned_vector_values_;
}

}  // namespace tessera
