// Mutates JSON as a tree: few changes to its bytes would get past the JSON library.
#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <random>
#include <span>
#include <sstream>

#include "tests/fuzz/fuzz.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace {

using Json = nlohmann::ordered_json;

std::vector<std::string> words;  // The dictionary's.

void collect(Json& value, std::vector<Json*>& nodes) {
  nodes.push_back(&value);
  if (value.is_structured())
    for (Json& child : value) collect(child, nodes);
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  size_t below(size_t count) { return random_() % count; }

  Json& any_node(Json& root) {
    std::vector<Json*> nodes;
    collect(root, nodes);
    return *nodes[below(nodes.size())];
  }

  void change(Json& node, const Json& graft) {
    const bool keep_type = below(4) != 0;
    if (keep_type && node.is_string()) {
      node = mutated(node.get<std::string>());
    } else if (keep_type && node.is_structured() && !node.empty() && below(4) == 0) {
      node.erase(std::next(node.begin(), static_cast<int>(below(node.size()))));
    } else if (keep_type && node.is_object()) {
      if (graft.is_object() && below(3) == 0) return node.update(graft);
      node[word()] = any_value(graft);
    } else if (keep_type && node.is_array()) {
      node.push_back(any_value(graft));
    } else {
      node = keep_type && node.is_number() ? number() : any_value(graft);
    }
  }

 private:
  std::string word() { return words.empty() ? "" : words[below(words.size())]; }

  static std::string mutated(std::string text) {
    const size_t size = text.size();
    text.resize(size + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    return text;
  }

  Json number() {
    constexpr double kReals[] = {0.5, -0.0, 0.1, 2.5, 1e-7, 5e-324, 1e19, -1e19, 1e39, 1.7e308};
    const uint64_t edge = (uint64_t{1} << below(64)) - below(2);
    switch (below(6)) {
      case 0: return kReals[below(std::size(kReals))];
      case 1: return edge;
      case 2: return static_cast<int64_t>(~edge);
      default: return static_cast<int>(below(12)) - 1;
    }
  }

  Json any_value(const Json& graft) {
    switch (below(10)) {
      case 0: return nullptr;
      case 1: return below(2) == 0;
      case 2: return word();
      case 3:
      case 4: return number();
      case 5: return Json::array({graft});
      case 6: return Json::object({{word(), graft}});
      default: return graft;
    }
  }

  std::minstd_rand random_;
};

// Returns 0 if it does not fit.
size_t store(const Json& value, uint8_t* out, size_t capacity) {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (text.size() > capacity) return 0;
  std::ranges::copy(text, out);
  return text.size();
}

Json parse(const uint8_t* data, size_t size) {
  return Json::parse(std::string_view(reinterpret_cast<const char*>(data), size), nullptr, false);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr std::string_view kFlag = "-dict=";
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (!argument.starts_with(kFlag)) continue;
    std::istringstream lines(tessera::fuzz::read_file(argument.substr(kFlag.size())));
    for (std::string line; std::getline(lines, line);)
      if (line.find('\\') == std::string::npos) words.push_back(line.substr(1, line.size() - 2));
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  Mutator mutator(seed);
  Json root = parse(data, size);
  if (!root.is_structured() || mutator.below(16) == 0)
    return LLVMFuzzerMutate(data, size, capacity);
  const Json graft = mutator.any_node(root);
  mutator.change(mutator.any_node(root), graft);
  const size_t stored = store(root, data, capacity);
  return stored > 0 ? stored : LLVMFuzzerMutate(data, size, capacity);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* other,
                                            size_t other_size, uint8_t* out, size_t capacity,
                                            unsigned seed) {
  Mutator mutator(seed);
  Json root = parse(data, size), donor = parse(other, other_size);
  if (!root.is_structured() || !donor.is_structured()) return 0;
  mutator.change(mutator.any_node(root), mutator.any_node(donor));
  return store(root, out, capacity);
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
