#include "weights/model_files.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "tests/weights/scratch.h"
#include "weights/hub/choice.h"

namespace tessera::test {
namespace {

using doctest::Contains;
using nlohmann::json;
using Names = std::vector<std::string>;

constexpr uint32_t kU16 = 2, kU32 = 4, kI32 = 5, kF32 = 6, kBool = 7, kString = 8, kArray = 9,
                   kU64 = 10;

std::string key(const std::string& name, uint32_t type, const std::string& value) {
  return counted(name) + bytes_of(type) + value;
}

std::string array(uint32_t type, uint64_t count, const std::string& items) {
  return bytes_of(type) + bytes_of(count) + items;
}

std::string tensor(const std::string& name, const std::vector<int64_t>& shape, uint32_t type,
                   uint64_t offset) {
  std::string entry = counted(name) + bytes_of(static_cast<uint32_t>(shape.size()));
  for (const int64_t extent : shape) entry += bytes_of(extent);
  return entry + bytes_of(type) + bytes_of(offset);
}

std::string gguf(const Names& keys, const Names& tensors, const std::string& data = "",
                 size_t alignment = 32) {
  std::string file = "GGUF" + bytes_of(3) + bytes_of(tensors.size()) + bytes_of(keys.size());
  for (const std::string& entry : keys) file += entry;
  for (const std::string& entry : tensors) file += entry;
  file.resize((file.size() + alignment - 1) / alignment * alignment);
  return file + data;
}

std::string sample_gguf() {
  return gguf({key("name", kString, counted("tiny")), key("large", kU64, bytes_of(~uint64_t{1})),
               key("negative", kI32, bytes_of(-7)), key("eps", kF32, bytes_of(0.25F)),
               key("flag", kBool, "\1"), key("general.alignment", kU32, bytes_of(64)),
               key("words", kArray, array(kString, 2, counted("a") + counted("")))},
              {tensor("norm", {16}, 0, 0), tensor("matrix", {32, 3}, 8, 64)},
              std::string(64, 'n') + std::string(102, 'm'), 64);
}

std::string shard(uint16_t index, const std::string& name) {
  return gguf(
      {key("split.no", kU16, bytes_of(index)), key("split.count", kU16, bytes_of<uint16_t>(2)),
       key("split.tensors.count", kI32, bytes_of(2))},
      {tensor(name, {1}, 0, 0)}, "1234");
}

std::string safetensors(const std::string& entry, const std::string& name = "w") {
  return counted(R"({"__metadata__": {}, ")" + name + "\": " + entry + "}") + "12345678";
}

constexpr const char* kEntry = R"({"dtype": "BF16", "shape": [1, 4], "data_offsets": [0, 8]})";

doctest::String refusal(const std::filesystem::path& path) {
  return refusal_of([&] { const ModelFiles files(path); });
}

TEST_CASE("a GGUF file gives its metadata and tensors") {
  const ScratchFolder folder;
  const ModelFiles files(folder.write("m.gguf", sample_gguf()));
  CHECK(files.metadata() == json::parse(R"({"name": "tiny", "large": 18446744073709551614,
      "negative": -7, "eps": 0.25, "flag": true, "general.alignment": 64, "words": ["a", ""]})"));
  REQUIRE(files.tensors().size() == 2);
  const StoredTensor& matrix = *files.find("matrix");
  CHECK(matrix.type == TensorType::Q8_0);
  CHECK(matrix.shape == std::vector<int64_t>{3, 32});
  CHECK(std::string(matrix.data, matrix.data + matrix.bytes) == std::string(102, 'm'));
  CHECK(files.find("other") == nullptr);
  CHECK(files.side_json("tokenizer.json").is_null());
}

TEST_CASE("both formats give tables of indices") {
  const ScratchFolder folder;
  folder.write("config.json", "{}");
  const std::string entry = R"({"dtype": "I32", "shape": [2], "data_offsets": [0, 8]})";
  for (const auto& path : {folder.write("m.gguf", gguf({}, {tensor("w", {2}, 26, 0)}, "12345678")),
                           folder.write("model.safetensors", safetensors(entry))}) {
    const ModelFiles files(path);
    const StoredTensor& table = *files.find("w");
    CHECK(table.type == TensorType::I32);
    CHECK(std::string(table.data, table.data + table.bytes) == "12345678");
  }
}

TEST_CASE("a GGUF file cut anywhere is refused by name") {
  const ScratchFolder folder;
  const std::string whole = sample_gguf();
  for (size_t size = 0; size < whole.size(); ++size)
    CHECK(refusal(folder.write("cut.gguf", whole.substr(0, size))) == Contains("cut.gguf: "));
}

TEST_CASE("whatever byte is damaged, a file is refused or its tensors lie inside it") {
  const ScratchFolder folder;
  folder.write("config.json", "{}");
  std::mt19937 random(1);
  for (const auto& [name, whole] :
       {std::pair{"m.gguf", sample_gguf()}, std::pair{"model.safetensors", safetensors(kEntry)}})
    for (size_t trial = 0; trial < 6 * whole.size(); ++trial) {
      std::string damaged = whole;
      damaged[trial % whole.size()] = static_cast<char>(random());
      std::filesystem::remove(folder.path() / name);  // ext4 waits for the disk on an overwrite.
      const std::filesystem::path path = folder.write(name, damaged);
      refusal_of([&] {
        const ModelFiles files(path);
        for (const StoredTensor& found : files.tensors()) {
          REQUIRE(found.bytes < damaged.size());
          CHECK(damaged.find(std::string(found.data, found.data + found.bytes)) != damaged.npos);
        }
      });
    }
}

TEST_CASE("each fault in a GGUF file is named") {
  const std::string data(128, 0);
  const std::string flag = key("flag", kBool, "\1");
  std::string nested = array(kU32, 0, "");
  for (int depth = 0; depth < 9; ++depth) nested = array(kArray, 1, nested);
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"<!DOCTYPE html>\n", "not a GGUF file"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"GGUF" + bytes_of(1), "version 1"},
      {"GGUF" + bytes_of(3 << 24), "big-endian"},
      {gguf({flag, flag}, {}), "appears twice"},
      {gguf({key("k", 13, "")}, {}), "13 is not a type"},
      {gguf({key("k", kArray, array(kU32, uint64_t{1} << 60, ""))}, {}), "items in an array"},
      {gguf({key("k", kArray, nested)}, {}), "too deeply"},
      {gguf({key("general.alignment", kU32, bytes_of(0))}, {}), "general.alignment"},
      {gguf({}, {tensor("t", {256}, 15, 0)}, data), "unsupported type Q8_K (15); download another"},
      {gguf({}, {tensor("t", {32}, 105, 0)}, data), "unsupported type ROCmFP3_MIX (105)"},
      {gguf({}, {tensor("t", {32}, 106, 0)}, data), "unsupported type ROCmFP2_MIX (106)"},
      {gguf({}, {tensor("t\n", {256}, 999, 0)}, data), "unsupported type 999"},
      {gguf({}, {tensor("t", {2048}, 42, 0)}, std::string(544, 0)), "older PrismML files"},
      {gguf({}, {tensor("t", {2048}, 42, 0), tensor("u", {1}, 0, 544)}, std::string(576, 0)),
       "older PrismML files"},
      {gguf({}, {tensor("t", {2048}, 42, 0)}, std::string(896, 0)), "TQ3_0"},
      {gguf({}, {tensor("t", {2048}, 42, 0)}, data), "past its end"},
      {gguf({}, {tensor("t", {33}, 8, 0)}, data), "blocks of 32"},
      {gguf({}, {tensor("t", {1 << 30, 1 << 30, 16}, 0, 0)}, data), "impossible shape"},
      {gguf({}, {tensor("t", {-1}, 0, 0)}, data), "impossible shape"},
      {gguf({}, {tensor("t", {1}, 0, 4)}, data), "not aligned"},
      {gguf({}, {tensor("t", {1}, 0, ~uint64_t{31})}, data), "past its end"},
      {gguf({}, {tensor("t", {16}, 0, 0), tensor("u", {1}, 0, 32)}, data), "overlaps"},
      {gguf({}, {tensor("t", {1}, 0, 0), tensor("t", {1}, 0, 32)}, data), "appears twice"},
      {shard(1, "b"), "must end in -00002-of-00002.gguf"},
  };
  const ScratchFolder folder;
  for (const auto& [bytes, cause] : cases)
    CHECK(refusal(folder.write("m.gguf", bytes)) == Contains(cause));
  CHECK(refusal(folder.path() / "absent.gguf") == Contains("No such file"));
  CHECK(refusal(folder.path()) == Contains("such as \"m.gguf\""));
}

TEST_CASE("any GGUF shard opens them all, and a missing one is named") {
  const ScratchFolder folder;
  const auto first = folder.write("m-00001-of-00002.gguf", shard(0, "a"));
  CHECK(refusal(first) == Contains("m-00002-of-00002.gguf: cannot be read"));
  const ModelFiles files(folder.write("m-00002-of-00002.gguf", shard(1, "b")));
  CHECK(files.path() == first);
  CHECK(files.find("a") != nullptr);
  CHECK(files.find("b") != nullptr);
}

TEST_CASE("a safetensors folder gives its shards' tensors and its side files") {
  const ScratchFolder folder;
  folder.write("config.json", "\xEF\xBB\xBF{\r\n\"model_type\": \"llama\"\r\n}\r\n");
  folder.write("chat_template.jinja", "\xEF\xBB\xBFone\r\ntwo");
  folder.write("tokenizer.json", "{\n\"a\": 1,\n}");
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  folder.write("1.safetensors", safetensors(kEntry, "a"));
  CHECK(refusal(folder.path()) == Contains("2.safetensors: cannot be read"));

  const ModelFiles files(folder.write("2.safetensors", safetensors(kEntry, "b")));
  CHECK(files.metadata().at("model_type") == "llama");
  CHECK(files.side_text("chat_template.jinja") == "one\ntwo");
  CHECK(files.side_json("generation_config.json").is_null());
  CHECK(refusal_of([&] { files.side_json("tokenizer.json"); }) ==
        Contains("tokenizer.json: invalid JSON on line 3"));
  REQUIRE(files.tensors().size() == 2);
  const StoredTensor& b = *files.find("b");
  CHECK(b.type == TensorType::BF16);
  CHECK(b.shape == std::vector<int64_t>{1, 4});
  CHECK(std::string(b.data, b.data + b.bytes) == "12345678");
}

TEST_CASE("each fault in a safetensors folder is named") {
  const ScratchFolder folder;
  CHECK(refusal(folder.path()) == Contains("neither model.safetensors"));
  folder.write("model.safetensors.index.json", R"({"weight_map": {"a": "../1.safetensors"}})");
  CHECK(refusal(folder.path()) == Contains("a file in this folder"));
  folder.write("model.safetensors", safetensors(kEntry));
  CHECK(refusal(folder.path()) == Contains("config.json: cannot be read"));
  folder.write("config.json", R"({"quantization_config": {"quant_method": "bitsandbytes"}})");
  CHECK(refusal(folder.path()) == Contains("quantization_config"));

  folder.write("config.json", "{}");
  const std::pair<std::string, const char*> cases[] = {
      {"abc", "header runs past"},
      {counted("[]"), "expected a JSON object"},
      {safetensors("7"), "damaged at tensor"},
      {safetensors(R"({"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]})"), "damaged"},
      {safetensors(R"({"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]})"), "F8_E4M3"},
      {safetensors(R"({"dtype": "F32", "shape": [1], "data_offsets": [0, 8]})"), "does not match"},
      {safetensors(R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 12]})"), "past its end"},
  };
  for (const auto& [bytes, cause] : cases)
    CHECK(refusal(folder.write("model.safetensors", bytes)) == Contains(cause));
}

TEST_CASE("a quantisation picks one model from a repository") {
  const Names files = {"mmproj-F16.gguf",
                       "m-BF16.gguf",
                       "m-UD-Q4_K_M.gguf",
                       "m-UD-Q4_K_XL.gguf",
                       "m.q4_k_m.gguf",
                       "Q8_0/m-Q8_0-00002-of-00002.gguf",
                       "Q8_0/m-Q8_0-00001-of-00002.gguf"};
  CHECK(choose_files(files, "").gguf == Names{"m.q4_k_m.gguf"});
  CHECK(choose_files(files, "ud-q4_k_m").gguf == Names{"m-UD-Q4_K_M.gguf"});
  CHECK(choose_files(files, "Q4_K_XL").gguf == Names{"m-UD-Q4_K_XL.gguf"});
  CHECK(choose_files(files, "m-BF16.gguf").gguf == Names{"m-BF16.gguf"});
  CHECK(choose_files(files, "q8_0").gguf == Names{files[6], files[5]});
  CHECK(choose_files(files, "F16").gguf.empty());
  CHECK(choose_files(files, "Q4_K").gguf.empty());
  CHECK(choose_files({"m-Q8_0.gguf", "mmproj.gguf"}, "").gguf == Names{"m-Q8_0.gguf"});
  CHECK(choose_files({"m-Q8_0.gguf", "model.safetensors"}, "").safetensors);
}

TEST_CASE("where there is no Q4_K_M, Q8_0 is taken, or else the first model") {
  CHECK(choose_files({"m-F16.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"}, "").gguf ==
        Names{"m-Q8_0.gguf"});
  CHECK(choose_files({"m-Q5_0.gguf", "m-Q4_0.gguf"}, "").gguf == Names{"m-Q4_0.gguf"});
  CHECK(choose_files({"m-imatrix.gguf", "m-q4_0.gguf"}, "").gguf == Names{"m-q4_0.gguf"});
  CHECK(choose_files({"m-Q2_K-imatrix.gguf"}, "").gguf == Names{"m-Q2_K-imatrix.gguf"});
  CHECK(choose_files({"m-Q5_0.gguf", "m-Q4_0.gguf"}, "Q8_0").gguf.empty());
}

TEST_CASE("no kind of draft model is taken for its model, or offered") {
  const std::string model = "a-model-with-a-long-name-MXFP4.gguf";
  for (const std::string kind : {"mtp", "dspark", "DFlash", "eagle3", "draft"}) {
    for (const std::string& draft :
         {kind + "-m", kind + "_m", "m-" + kind, "m_" + kind + "_a", kind + "/m"}) {
      CAPTURE(draft);
      const Names files = {draft + "-MXFP4.gguf", draft + "-Q4_K_M.gguf", model};
      CHECK(choose_files(files, "MXFP4").gguf == Names{model});
      CHECK(choose_files(files, "").gguf == Names{model});
      CHECK(choose_files(files, "Q4_K_M").gguf.empty());
      CHECK(gguf_models(files) == Names{model});
    }
    CHECK(choose_files({kind + "-m-Q8_0.gguf"}, "").gguf.empty());
  }
  CHECK(gguf_models({"m-MTP-Q8_0.gguf", "m-DFlash-Q8_0.gguf"}) == Names{"m-MTP-Q8_0.gguf"});
}

TEST_CASE("the MTP head is the one beside the model, of its type or else quantised") {
  const Names files = {"m-Q4_0.gguf",     "m-MTP-Q8_0.gguf", "mtp-m-BF16.gguf", "mtp-m-Q4_0.gguf",
                       "mtp-m-Q8_0.gguf", "mtp-m.json",      "b/MTP_b-F16.gguf"};
  CHECK(choose_drafter(files, {"mtp"}, "q4_0").gguf == Names{"mtp-m-Q4_0.gguf"});
  CHECK(choose_drafter(files, {"mtp"}, "Q4_K_M").gguf == Names{"mtp-m-Q8_0.gguf"});
  CHECK(choose_drafter(files, {"mtp"}, "", "elsewhere").gguf == Names{"mtp-m-Q8_0.gguf"});
  CHECK(choose_drafter(files, {"mtp"}, "Q8_0", "b").gguf == Names{"b/MTP_b-F16.gguf"});
  CHECK(choose_drafter({files[2], files[3]}, {"mtp"}, "").gguf == Names{files[3]});
  CHECK(choose_drafter(files, {"mtp"}, "mtp-m-BF16.gguf").gguf == Names{"mtp-m-BF16.gguf"});
  CHECK(choose_drafter(files, {"mtp"}, "m-Q4_0.gguf").gguf.empty());
  CHECK(choose_drafter({files[0], files[1]}, {"mtp"}, "Q8_0").gguf.empty());
}

TEST_CASE("a draft head is not taken for its model") {
  const Names files = {"m-MTP-Q4K-Q8_0-F32.gguf", "m-Q4KExperts-F16HC-Q8_0-chat-v2.gguf"};
  CHECK(choose_files(files, "Q8_0").gguf == Names{files[1]});
  CHECK(choose_files(files, "").gguf == Names{files[1]});
  CHECK(choose_files(files, "Q4K").gguf.empty());
  CHECK(choose_files(files, "MTP-Q4K").gguf == Names{files[0]});
  CHECK(choose_files({"m-MTP-Q8_0.gguf", "m-MTP-F16.gguf"}, "Q8_0").gguf.size() == 1);
}

}  // namespace
}  // namespace tessera::test
