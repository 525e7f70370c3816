#include "weights/model_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "weights/formats.h"
#include "weights/repack/memory.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

FileContents read_model(const fs::path& path) {
  std::error_code ignored;  // Whatever the trouble is, opening the file reports it.
  if (fs::is_directory(path, ignored)) return read_safetensors(path);
  const bool in_folder = path.extension() == ".safetensors" || path.extension() == ".json";
  if (in_folder && fs::exists(path, ignored))
    return read_safetensors(fs::absolute(path).parent_path());
  return read_gguf(path);
}

// Python's json module writes these constants, and transformers has saved configs with them.
std::string without_python_constants(std::string_view text) {
  std::string json;
  for (bool in_string = false; !text.empty();) {
    size_t size = in_string && text.front() == '\\' ? 2 : 1;
    std::string_view piece = text.substr(0, size);
    in_string ^= piece == "\"";
    using Constant = std::pair<std::string_view, std::string_view>;
    for (const auto& [name, value] : {Constant{"Infinity", "1e308"}, Constant{"NaN", "null"}}) {
      if (in_string || !text.starts_with(name)) continue;
      size = name.size();
      piece = value;
    }
    json += piece;
    text.remove_prefix(std::min(size, text.size()));
  }
  return json;
}

}  // namespace

int64_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

MappedFile map_weights(const fs::path& path) {
  MappedFile file(path);
  if (file.bytes().empty()) refuse(path, "the file is empty");
  if (file.text().starts_with("version https://git-lfs"))
    refuse(path, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
  return file;
}

void measure(StoredTensor& tensor, const fs::path& file, std::optional<TypeTraits> layout) {
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  int64_t elements = 1;
  for (const int64_t extent : tensor.shape) {
    if (extent < 1 || extent > std::numeric_limits<int>::max() || extent > kMaxElements / elements)
      refuse(file, "tensor {} has the impossible shape {}", quote(tensor.name), tensor.shape);
    elements *= extent;
  }
  const TypeTraits traits = layout.value_or(traits_of(tensor.type));
  const int64_t row = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (row % traits.block_weights != 0)
    refuse(file, "tensor {} has rows of {}, which {}'s blocks of {} do not divide",
           quote(tensor.name), row, traits.name, traits.block_weights);
  tensor.bytes = elements / traits.block_weights * traits.block_bytes;
}

void locate(StoredTensor& tensor, const MappedFile& file, uint64_t data_start, uint64_t offset,
            std::optional<TypeTraits> layout) {
  measure(tensor, file.path(), layout);
  const uint64_t size = file.bytes().size();
  if (data_start > size || offset > size - data_start || tensor.bytes > size - data_start - offset)
    refuse(file.path(), "the file is truncated or damaged: tensor {} lies past its end",
           quote(tensor.name));
  tensor.data = file.bytes().data() + data_start + offset;
}

nlohmann::json parse_object(std::string_view text, const fs::path& path) {
  try {
    nlohmann::json value = nlohmann::json::parse(text);
    if (!value.is_object()) refuse(path, "expected a JSON object, found {}", value.type_name());
    return value;
  } catch (const nlohmann::json::parse_error& error) {
    if (const std::string mended = without_python_constants(text); mended != text)
      return parse_object(mended, path);
    const std::string_view before = text.substr(0, error.byte - 1);
    refuse(path, "invalid JSON on line {}", std::ranges::count(before, '\n') + 1);
  } catch (const nlohmann::json::out_of_range&) {
    refuse(path, "invalid JSON: a number is too large");
  }
}

void FileContents::add(StoredTensor tensor, const fs::path& file) {
  if (!index_of.emplace(tensor.name, tensors.size()).second)
    refuse(file, "tensor {} appears twice", quote(tensor.name));
  tensors.push_back(std::move(tensor));
}

void FileContents::add(MappedFile file, std::vector<StoredTensor> found) {
  file.require_unchanged();
  std::ranges::sort(found, {}, &StoredTensor::data);
  const uint8_t* previous_end = file.bytes().data();
  for (StoredTensor& tensor : found) {
    if (tensor.data < previous_end)
      refuse(file.path(), "tensor {} overlaps another", quote(tensor.name));
    previous_end = tensor.data + tensor.bytes;
    add(std::move(tensor), file.path());
  }
  files.push_back(std::move(file));
}

ModelFiles::ModelFiles(const fs::path& path) : ModelFiles(read_model(path)) {}
ModelFiles::ModelFiles(FileContents contents)
    : contents_(std::make_unique<FileContents>(std::move(contents))) {}
ModelFiles::ModelFiles(ModelFiles&&) noexcept = default;
ModelFiles& ModelFiles::operator=(ModelFiles&&) noexcept = default;
ModelFiles::~ModelFiles() = default;

FileFormat ModelFiles::format() const { return contents_->format; }
const fs::path& ModelFiles::path() const { return contents_->path; }
const nlohmann::json& ModelFiles::metadata() const { return contents_->metadata; }

const std::vector<StoredTensor>& ModelFiles::tensors() const {
  if (!contents_->lists_tensors) throw NotDownloaded();
  return contents_->tensors;
}

const StoredTensor* ModelFiles::find(std::string_view name) const {
  if (!contents_->lists_tensors && !name.empty()) throw NotDownloaded();
  const auto found = contents_->index_of.find(name);
  return found == contents_->index_of.end() ? nullptr : &contents_->tensors[found->second];
}

const std::vector<StoredTensor>& ModelFiles::originals() const {
  return contents_->originals.empty() ? tensors() : contents_->originals;
}

void ModelFiles::repack(const uint8_t* address, cpu::ThreadPool* pool) const {
  if (contents_->repacked) contents_->repacked->fill(address, pool);
}

void ModelFiles::release_repacked() const {
  if (contents_->repacked) contents_->repacked->release();
}

const MappedFile& ModelFiles::file_of(const StoredTensor& tensor) const {
  return *std::ranges::find_if(contents_->files, [&](const MappedFile& file) {
    return tensor.data >= file.bytes().data() && tensor.data <= &file.bytes().back();
  });
}

void ModelFiles::require_unchanged() const {
  for (const MappedFile& file : contents_->files) file.require_unchanged();
}

std::optional<std::string> ModelFiles::side_text(std::string_view name) const {
  if (format() == FileFormat::kGguf || !fs::exists(path() / name)) return std::nullopt;
  return read_text(path() / name);
}

nlohmann::json ModelFiles::side_json(std::string_view name) const {
  const std::optional<std::string> text = side_text(name);
  return text ? parse_object(*text, path() / name) : nlohmann::json();
}

}  // namespace tessera
