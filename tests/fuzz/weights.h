// What must hold of a model's files, in either format.
#pragma once

#include <optional>

#include "tests/fuzz/fuzz.h"
#include "weights/formats.h"
#include "weights/repack/memory.h"

namespace tessera::fuzz {

// The sanitizers cannot tell, since the files are mapped.
inline bool in_a_file(const StoredTensor& tensor, const FileContents& contents) {
  return std::ranges::any_of(contents.files, [&](const MappedFile& file) {
    const std::span bytes = file.bytes();
    return tensor.bytes <= bytes.size() && tensor.data >= bytes.data() &&
           tensor.data <= bytes.data() + bytes.size() - tensor.bytes;
  });
}

// They are refused in one line that names a file, or else each tensor lies within one or can be
// repacked from those that do.
inline std::optional<FileContents> check_weights(FileContents (*read)(const std::filesystem::path&),
                                                 const std::filesystem::path& path) {
  std::optional<FileContents> contents;
  try {
    contents = read(path);
  } catch (const std::runtime_error& error) {
    const std::string_view message = error.what();
    require(message.starts_with(path.string()) && message.find('\n') == std::string_view::npos);
    return std::nullopt;
  }
  for (const StoredTensor& tensor : contents->originals) require(in_a_file(tensor, *contents));
  for (const StoredTensor& tensor : contents->tensors) {
    const TypeTraits traits = traits_of(tensor.type);
    require(static_cast<size_t>(tensor.elements() / traits.block_weights * traits.block_bytes) ==
            tensor.bytes);
    if (tensor.source.empty())
      require(in_a_file(tensor, *contents));
    else
      contents->repacked->fill(tensor.data, nullptr);
    require(&contents->tensors[contents->index_of.at(tensor.name)] == &tensor);
  }
  return contents;
}

}  // namespace tessera::fuzz
