// The cache manager: one pool of pages for all sequences, and one prefix tree to share them by.
//
// Callers speak of positions and of costs in pages. What a position needs in order to be resumed
// is the retention rule, and is known only here. The rule is Append: every token's entry stays,
// so a sequence can resume after any full page.
#pragma once

#include <span>
#include <vector>

#include "kernels/ops.h"
#include "kvcache/page_pool.h"
#include "kvcache/prefix_tree.h"

namespace tessera {

// What one sequence holds. Only KvCache changes it.
struct Lease {
  std::vector<PageId> pages;  // In the order of their positions.
  int published = 0;          // So many, from the first, are in the tree. They are never written.
};

// The longest prefix from which a sequence can resume. It is valid until the cache changes.
struct Hit {
  int position = 0;
  std::vector<PageId> pages;
};

class KvCache {
 public:
  KvCache(int pages, int page_tokens) : page_tokens_(page_tokens), pool_(pages), tree_(pages) {}

  int cached_pages() const { return tree_.idle_pages(); }
  int available_pages() const { return pool_.free_pages() + cached_pages(); }
  int used_pages() const { return pool_.size() - available_pages(); }

  int pages_for(int length) const { return (length + page_tokens_ - 1) / page_tokens_; }
  // The last position up to `length` at which another sequence could resume.
  int resume_point(int length) const { return length - length % page_tokens_; }

  Hit find(std::span<const Token> tokens) const;

  // How many of available_pages() it takes to make room for `length` tokens.
  int cost(const Hit& hit, int length) const;
  int cost(const Lease& lease, int length) const;

  Lease acquire(Hit hit);
  void extend(Lease& lease, int length);  // Its cost must be available.
  // Offers the lease's first tokens to others. Their entries must be written before any step
  // that is launched from now on reads them.
  void publish(Lease& lease, std::span<const Token> tokens);
  // Withdraws all that the lease has published or found, and whatever continues it.
  void distrust(const Lease& lease);
  // Empties the lease, which no step in flight may use. What it published stays until evicted.
  void release(Lease& lease);

 private:
  int page_tokens_;
  PagePool pool_;
  PrefixTree tree_;
};

}  // namespace tessera
