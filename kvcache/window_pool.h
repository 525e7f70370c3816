// The KV pages of sliding-window layers.
#pragma once

#include <vector>

#include "kvcache/page_pool.h"

namespace tessera {

// References to consecutive window pages of one sequence.
struct Window {
  std::vector<PageId> pages;  // Indexed from the sequence's start.
  int first = 0;              // Pages before this index have been released.
};

// A page is free as soon as nobody holds it. Steps run in order, so a step that has been launched
// needs no reference: whatever overwrites its pages comes after it.
class WindowPool {
 public:
  // With a `window` of 0, every Window stays empty.
  WindowPool(int window, int pages, int page_tokens)
      : window_(window), page_tokens_(page_tokens), pool_(pages) {}

  int free_pages() const { return pool_.free_pages(); }
  int cost(const Window& window, int length) const;
  int first_page(int position) const;  // Of those in this token's window.
  int holders(PageId page) const { return pool_.holders(page); }

  // A window that has slid to `position`, but has yet to be extended to there.
  Window empty_at(int position) const;
  void extend(Window& window, int length);   // cost() pages must be free.
  void slide(Window& window, int position);  // Releases pages outside this token's window.
  // New references to the pages of the keys that precede `position` in its window.
  Window share(const Window& window, int position);
  void release(Window& window);

 private:
  int pages_for(int length) const;
  void drop_before(Window& window, int page);

  int window_;
  int page_tokens_;
  PagePool pool_;
};

}  // namespace tessera
