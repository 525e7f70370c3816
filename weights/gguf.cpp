// GGUF, versions 2 and 3: a header, metadata, a table of tensors, then their aligned data.
#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "weights/formats.h"
#include "weights/repack/repacker.h"
#include "weights/shards.h"

namespace tessera {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxItems = 1 << 24;  // Far above any vocabulary; it bounds our memory.
constexpr int kDeepestArray = 4;
constexpr uint32_t kMaxDimensions = 4;

enum class ValueType : uint32_t {  // NOLINT(performance-enum-size): the width in the file.
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

// Only for messages: the types that files in circulation have and tessera cannot compute with.
std::string unsupported_type_name(uint32_t id) {
  static const std::map<uint32_t, std::string_view> names = {
      {9, "Q8_1"},          {15, "Q8_K"},         {24, "I8"},       {25, "I16"},
      {27, "I64"},          {28, "F64"},          {102, "ROCmFP6"}, {103, "ROCmFP8"},
      {105, "ROCmFP3_MIX"}, {106, "ROCmFP2_MIX"}, {142, "PQ2_0"},   {143, "PTQ1_0"}};
  const auto found = names.find(id);
  return found == names.end() ? std::to_string(id) : fmt::format("{} ({})", found->second, id);
}

struct Header {
  json metadata;
  std::vector<StoredTensor> tensors;               // Not yet located.
  std::vector<uint64_t> offsets;                   // Of each, from `data_start`.
  std::vector<std::optional<TypeTraits>> layouts;  // Of each that has a foreign type.
  uint64_t data_start = 0;
};

// Reads one file from front to back, never past its end.
class Parser {
 public:
  explicit Parser(const FileStart& file)
      : file_(file), loaded_(file.first(std::min<uint64_t>(8, file.size))) {
    if (!loaded_.starts_with("GGUF"))
      refuse(path(), "not a GGUF file: it starts with {}", quote(loaded_.substr(0, 8)));
    take(4);
    const auto version = number<uint32_t>();
    if (version != 0 && (version & 0xFFFF) == 0) refuse(path(), "big-endian GGUF is not supported");
    if (version != 2 && version != 3) refuse(path(), "GGUF version {} is not supported", version);
    tensor_count_ = count("tensors");
    key_count_ = count("metadata keys");
  }

  json metadata() {
    json all = json::object();
    for (uint64_t i = 0; i < key_count_; ++i) {
      const std::string key = text();
      if (all.contains(key)) refuse(path(), "the key {} appears twice", quote(key));
      all[key] = value(number<ValueType>(), 0);
    }
    return all;
  }

  void read_tensors(Header& header, uint64_t alignment) {
    std::vector<StoredTensor>& found = header.tensors;
    std::vector<uint64_t>& offsets = header.offsets;
    for (uint64_t i = 0; i < tensor_count_; ++i) {
      found.push_back(tensor_header(header.layouts.emplace_back()));
      offsets.push_back(number<uint64_t>());
      if (offsets.back() % alignment != 0)
        refuse(path(), "tensor {} is not aligned to {} bytes", quote(found.back().name), alignment);
    }
    header.data_start = (position_ + alignment - 1) / alignment * alignment;
    std::set<uint64_t> boundaries(offsets.begin(), offsets.end());
    boundaries.insert(file_.size - std::min(header.data_start, file_.size));
    for (size_t i = 0; i < found.size(); ++i) {
      const auto next = boundaries.upper_bound(offsets[i]);
      if (found[i].type == TensorType::Q2_0 && !header.layouts[i] && next != boundaries.end())
        refuse_other_type_42(found[i], *next - offsets[i], alignment);
    }
  }

 private:
  const std::filesystem::path& path() const { return file_.path; }
  uint64_t bytes_left() const { return file_.size - position_; }

  std::string_view take(uint64_t bytes) {
    if (bytes > bytes_left())
      refuse(path(), "the file is truncated or damaged: its header runs past its end");
    position_ += bytes;
    if (position_ > loaded_.size()) loaded_ = file_.first(position_);
    return loaded_.substr(position_ - bytes, bytes);
  }

  template <typename T>
  T number() {
    T result;
    const std::string_view bytes = take(sizeof result);
    std::memcpy(&result, bytes.data(), bytes.size());
    return result;
  }

  uint64_t count(std::string_view of) {
    const auto items = number<uint64_t>();
    if (items > std::min<uint64_t>(kMaxItems, bytes_left()))
      refuse(path(), "the file is truncated or damaged: it claims {} {}", items, of);
    return items;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  json value(ValueType type, int depth) {
    switch (type) {
      case ValueType::kU8: return number<uint8_t>();
      case ValueType::kI8: return number<int8_t>();
      case ValueType::kU16: return number<uint16_t>();
      case ValueType::kI16: return number<int16_t>();
      case ValueType::kU32: return number<uint32_t>();
      case ValueType::kI32: return number<int32_t>();
      case ValueType::kU64: return number<uint64_t>();
      case ValueType::kI64: return number<int64_t>();
      case ValueType::kF32: return number<float>();
      case ValueType::kF64: return number<double>();
      case ValueType::kBool: return number<uint8_t>() != 0;
      case ValueType::kString: return text();
      case ValueType::kArray: return array(depth + 1);
    }
    refuse(path(), "the metadata is damaged: {} is not a type of value", fmt::underlying(type));
  }

  json array(int depth) {
    if (depth > kDeepestArray) refuse(path(), "the metadata nests arrays too deeply");
    const auto type = number<ValueType>();
    json items = json::array();
    for (uint64_t left = count("items in an array"); left > 0; --left)
      items.push_back(value(type, depth));
    return items;
  }

  StoredTensor tensor_header(std::optional<TypeTraits>& layout) {
    StoredTensor tensor{.name = text()};
    const auto dimensions = number<uint32_t>();
    if (dimensions > kMaxDimensions)
      refuse(path(), "tensor {} claims {} dimensions", quote(tensor.name), dimensions);
    for (uint32_t i = 0; i < dimensions; ++i) tensor.shape.push_back(number<int64_t>());
    std::ranges::reverse(tensor.shape);
    const auto id = number<uint32_t>();
    // An EAGLE drafter's list of token ids. As in safetensors, each is given as two words.
    if (constexpr uint32_t kI64 = 27; id == kI64 && tensor.name == "d2t") {
      tensor.shape.push_back(2);
      tensor.type = TensorType::I32;
      return tensor;
    }
    if (const repack::ForeignType* foreign = repack::find_foreign_type(id)) {
      layout = foreign->layout;
      tensor.source = foreign->layout.name;
    }
    const std::optional<TypeTraits> traits = layout ? layout : find_type(id);
    if (!traits)
      refuse(path(),
             "tensor {} has the unsupported type {}; download another quantisation, such as Q4_K_M "
             "or IQ4_XS",
             quote(tensor.name), unsupported_type_name(id));
    tensor.type = traits->type;
    return tensor;
  }

  // Three formats have type id 42. Only the gap before the next tensor tells them apart.
  void refuse_other_type_42(const StoredTensor& tensor, uint64_t gap, uint64_t alignment) const {
    double weights = 1;  // The shape is not yet checked, and could overflow an integer.
    for (const int64_t extent : tensor.shape) weights *= static_cast<double>(extent);
    const auto spare = [&](int block_weights, int block_bytes) {
      return static_cast<double>(gap) - weights / block_weights * block_bytes;
    };
    const auto padding = static_cast<double>(alignment);
    constexpr TypeTraits kOurs = traits_of(TensorType::Q2_0);
    const double ours = spare(kOurs.block_weights, kOurs.block_bytes);
    const double prism = spare(128, 34);
    if (ours < 0 && prism >= 0 && prism < padding)
      refuse(path(),
             "tensor {} has the unsupported type 42 of older PrismML files: Q2_0 in blocks of 128, "
             "not 64",
             quote(tensor.name));
    if (weights > 0 && ours >= padding)
      refuse(path(),
             "tensor {} is too large for Q2_0: its type 42 may be Lucebox's TQ3_0, which is "
             "unsupported",
             quote(tensor.name));
  }

  const FileStart& file_;
  std::string_view loaded_;
  uint64_t position_ = 0;
  uint64_t tensor_count_ = 0;
  uint64_t key_count_ = 0;
};

uint64_t integer_or(const json& metadata, const char* key, uint64_t otherwise,
                    const std::filesystem::path& path) {
  if (!metadata.contains(key)) return otherwise;
  if (!metadata[key].is_number_integer()) refuse(path, "{} is not an integer", key);
  return metadata[key].get<uint64_t>();
}

Header read_header(const FileStart& file, size_t index, size_t shards) {
  const std::filesystem::path& path = file.path;
  Parser parser(file);
  Header header{.metadata = parser.metadata()};
  const json& metadata = header.metadata;

  const uint64_t claimed_index = integer_or(metadata, "split.no", 0, path);
  const uint64_t claimed_shards =
      std::max<uint64_t>(1, integer_or(metadata, "split.count", 1, path));
  if (claimed_index != index || claimed_shards != shards)
    refuse(path, "this is shard {0} of {1}, so its name must end in -{0:05}-of-{1:05}.gguf",
           claimed_index + 1, claimed_shards);

  const uint64_t alignment = integer_or(metadata, "general.alignment", 32, path);
  if (!std::has_single_bit(alignment) || alignment > kMaxItems)
    refuse(path, "general.alignment is {}, which is not a small power of two", alignment);
  parser.read_tensors(header, alignment);
  return header;
}

}  // namespace

std::vector<std::string> gguf_shards(const std::string& name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  if (name.size() < kPattern.size()) return {name};
  const size_t stem = name.size() - kPattern.size();
  const auto fits = [](char c, char wanted) {
    return wanted == '#' ? c >= '0' && c <= '9' : c == wanted;
  };
  if (!std::ranges::equal(name.substr(stem), kPattern, fits)) return {name};

  const int count = std::stoi(name.substr(stem + kPattern.find("of-") + 3));
  std::vector<std::string> shards;
  for (int shard = 1; shard <= count; ++shard)
    shards.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", name.substr(0, stem), shard, count));
  return shards.empty() ? std::vector{name} : shards;
}

FileContents read_gguf(const std::filesystem::path& path) {
  const std::vector<std::string> shards = gguf_shards(path.string());
  FileContents contents{.format = FileFormat::kGguf, .path = shards.front()};
  for (size_t index = 0; index < shards.size(); ++index) {
    MappedFile file = map_weights(shards[index]);
    const auto whole = [&](uint64_t /*bytes*/) { return file.text(); };
    Header header = read_header({file.path(), file.bytes().size(), whole}, index, shards.size());
    for (size_t i = 0; i < header.tensors.size(); ++i)
      locate(header.tensors[i], file, header.data_start, header.offsets[i], header.layouts[i]);
    contents.add(std::move(file), std::move(header.tensors));
    if (index == 0) contents.metadata = std::move(header.metadata);
  }

  const size_t found = contents.tensors.size();
  const uint64_t expected = integer_or(contents.metadata, "split.tensors.count", found, path);
  if (expected != found) refuse(path, "its shards hold {} tensors, not {}", found, expected);
  repack::repack_gguf(contents);
  return contents;
}

FileContents read_gguf_headers(const std::vector<FileStart>& shards) {
  FileContents contents{.format = FileFormat::kGguf, .path = shards.front().path};
  for (size_t index = 0; index < shards.size(); ++index) {
    Header header = read_header(shards[index], index, shards.size());
    for (StoredTensor& tensor : header.tensors) {
      measure(tensor, shards[index].path);
      contents.add(std::move(tensor), shards[index].path);
    }
    if (index == 0) contents.metadata = std::move(header.metadata);
  }
  return contents;
}

}  // namespace tessera
