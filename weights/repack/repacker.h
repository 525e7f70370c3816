// Replaces the tensors that no device reads, and their scales, by tensors of a type that all do.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "weights/repack/memory.h"

namespace tessera {

struct FileContents;

namespace repack {

// A tensor of scales, in any float type.
class Floats {
 public:
  explicit Floats(const StoredTensor& tensor);

  float operator[](int64_t index) const { return read_(data_, index); }

 private:
  const uint8_t* data_;
  float (*read_)(const uint8_t*, int64_t);
};

class Repacker {
 public:
  explicit Repacker(FileContents& contents) : contents_(contents) {}

  // The files' own, until finish(). Their data stays valid after it.
  const std::vector<StoredTensor>& tensors() const;
  const StoredTensor* take(const std::string& name);  // It is dropped. Null if there is none.
  const StoredTensor& require(const std::string& name, const StoredTensor& needed_by);

  // `tensor` has its name, type, shape and source.
  void add(StoredTensor tensor, RowWriter write);
  void check(bool holds, const StoredTensor& tensor, std::string_view complaint) const;

  // Refuses a tensor of a foreign type that nothing has taken.
  void finish();

 private:
  FileContents& contents_;
  std::set<const StoredTensor*> taken_;
  std::vector<StoredTensor> added_;
};

// GGUF's NVFP4, Q1_0, TQ1_0 and TQ2_0.
struct ForeignType {
  uint32_t id;
  TypeTraits layout;  // Its `type` stands in until the tensor is repacked.
};

const ForeignType* find_foreign_type(uint32_t id);
void repack_gguf(FileContents& contents);

// Refuses a quantization_config that repack_safetensors() would misread.
void check_quantisation(const FileContents& contents);
void repack_safetensors(FileContents& contents);

// GPTQ, AWQ and compressed-tensors' integers. GPTQ's first format stores each zero point less 1.
void repack_integers(Repacker& repacker, bool zeros_less_one);

}  // namespace repack
}  // namespace tessera
