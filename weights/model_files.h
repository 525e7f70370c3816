// A model as it lies on disk: GGUF shards or a safetensors folder, mapped into memory.
//
// Failures are thrown as std::runtime_error, in one line that names the file and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/quant/tensor_type.h"
#include "weights/file.h"

namespace tessera {

namespace cpu {
class ThreadPool;
}

enum class FileFormat : uint8_t { kGguf, kSafetensors };

struct StoredTensor {
  std::string name;
  TensorType type = TensorType::F32;
  std::vector<int64_t> shape;     // Outermost first, as in NumPy: a matrix is [outputs, inputs].
  const uint8_t* data = nullptr;  // Not always aligned. Valid while its ModelFiles lives.
  size_t bytes = 0;
  // The file's own format, such as "AWQ", if no device reads that. The rest then describes the
  // tensor as it is repacked, and `data` may be read only after ModelFiles::repack().
  std::string_view source;

  int64_t elements() const;
};

struct FileContents;

// Thrown on asking a model for more than has been downloaded. See ModelCheck in hub.h.
struct NotDownloaded : std::exception {};

class ModelFiles {
 public:
  // `path` is a GGUF file (any shard of a split one), a safetensors folder or a file in one.
  explicit ModelFiles(const std::filesystem::path& path);
  explicit ModelFiles(FileContents contents);
  ModelFiles(ModelFiles&&) noexcept;
  ModelFiles& operator=(ModelFiles&&) noexcept;
  ~ModelFiles();

  FileFormat format() const;
  const std::filesystem::path& path() const;  // The first GGUF shard, or the folder.

  // GGUF's metadata as one flat object ("tokenizer.ggml.tokens": [...]), or a folder's config.json.
  // GGUF's strings need not be valid UTF-8.
  const nlohmann::json& metadata() const;

  // A file beside the safetensors, such as tokenizer.json or chat_template.jinja, with no byte
  // order mark and with "\n" for "\r\n". Absent files, and all for GGUF, give nothing, or null.
  std::optional<std::string> side_text(std::string_view name) const;
  nlohmann::json side_json(std::string_view name) const;

  const std::vector<StoredTensor>& tensors() const;       // In the files' order.
  const StoredTensor* find(std::string_view name) const;  // Null if there is none.
  const std::vector<StoredTensor>& originals() const;     // Before any was repacked.
  // Makes the tensor that holds `address` readable until release_repacked(), if it has a `source`.
  // Only one thread may use these two.
  void repack(const uint8_t* address, cpu::ThreadPool* pool = nullptr) const;
  void release_repacked() const;
  const MappedFile& file_of(const StoredTensor& tensor) const;
  void require_unchanged() const;  // As MappedFile's, for every file of weights.

 private:
  std::unique_ptr<FileContents> contents_;
};

}  // namespace tessera
