#include "weights/repack/repacker.h"

#include <utility>

#include "kernels/quant/blocks.h"
#include "weights/formats.h"
#include "weights/repack/rows.h"

namespace tessera::repack {

Floats::Floats(const StoredTensor& tensor) : data_(tensor.data) {
  using Data = const uint8_t*;
  if (tensor.source == "F8_E4M3")
    read_ = [](Data data, int64_t i) { return formats::e4m3_to_float(data[i]); };
  else if (!tensor.source.empty())
    read_ = [](Data data, int64_t i) { return e8m0_to_float(data[i]); };
  else if (tensor.type == TensorType::F16)
    read_ = [](Data data, int64_t i) { return formats::f16_at(data + 2 * i); };
  else if (tensor.type == TensorType::BF16)
    read_ = [](Data data, int64_t i) { return bf16_to_float(formats::u16_at(data + 2 * i)); };
  else
    read_ = [](Data data, int64_t i) { return float_from_bits(formats::u32_at(data + 4 * i)); };
}

const std::vector<StoredTensor>& Repacker::tensors() const { return contents_.tensors; }

const StoredTensor* Repacker::take(const std::string& name) {
  const auto found = contents_.index_of.find(name);
  if (found == contents_.index_of.end()) return nullptr;
  return *taken_.insert(&contents_.tensors[found->second]).first;
}

const StoredTensor& Repacker::require(const std::string& name, const StoredTensor& needed_by) {
  const StoredTensor* tensor = take(name);
  if (tensor == nullptr)
    refuse(contents_.path, "tensor {} is missing, which {} needs", quote(name),
           quote(needed_by.name));
  return *tensor;
}

void Repacker::add(StoredTensor tensor, RowWriter write) {
  measure(tensor, contents_.path);
  if (!contents_.repacked) contents_.repacked = std::make_shared<Memory>();
  contents_.repacked->reserve(tensor, std::move(write));
  added_.push_back(std::move(tensor));
}

void Repacker::check(bool holds, const StoredTensor& tensor, std::string_view complaint) const {
  if (!holds) refuse(contents_.path, "tensor {} {}", quote(tensor.name), complaint);
}

void Repacker::finish() {
  for (const StoredTensor& tensor : contents_.tensors)
    if (!tensor.source.empty() && !taken_.contains(&tensor))
      refuse(contents_.path, "tensor {} is {}, in a quantisation that is not supported; {}",
             quote(tensor.name), tensor.source, kSupportedQuantisations);
  if (taken_.empty()) return;
  contents_.originals = std::exchange(contents_.tensors, {});
  contents_.index_of.clear();
  for (const StoredTensor& tensor : contents_.originals)
    if (!taken_.contains(&tensor)) contents_.add(tensor, contents_.path);
  for (StoredTensor& tensor : added_) contents_.add(std::move(tensor), contents_.path);
}

}  // namespace tessera::repack
