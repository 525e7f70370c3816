#include "text/tokenizer/trie.h"

#include <algorithm>
#include <queue>
#include <span>

namespace tessera {

Trie::Trie(Entries entries) : labels_(1, '\0') {
  std::ranges::sort(entries);
  struct Subtree {
    std::span<const Entries::value_type> entries;
    size_t depth;  // So many first bytes are the same in all of them.
  };
  std::queue<Subtree> pending;
  for (pending.push({entries, 0}); !pending.empty(); pending.pop()) {
    auto rest = pending.front().entries;
    const size_t depth = pending.front().depth;
    longest_ = std::max(longest_, depth);
    Node& node = nodes_.emplace_back(Node{static_cast<uint32_t>(labels_.size())});
    for (; !rest.empty() && rest.front().first.size() == depth; rest = rest.subspan(1))
      node.token = rest.front().second;
    while (!rest.empty()) {
      const char label = rest.front().first[depth];
      const auto end = std::ranges::partition_point(
          rest, [&](const auto& entry) { return entry.first[depth] == label; });
      labels_ += label;
      pending.push({{rest.begin(), end}, depth + 1});
      rest = {end, rest.end()};
    }
  }
  nodes_.push_back({static_cast<uint32_t>(labels_.size())});
}

Trie::Entries ordinary_tokens(const Vocabulary& vocabulary) {
  Trie::Entries entries;
  for (Token id = 0; const std::string& spelling : vocabulary.tokens)
    entries.emplace_back(spelling, id++);
  for (const AddedToken& token : vocabulary.added)
    if (token.control) entries[token.id].first = {};
  return entries;
}

}  // namespace tessera
