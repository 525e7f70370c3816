// Which pages of the KV cache are free, and a reference count for each of the others.
#pragma once

#include <cstdint>
#include <vector>

namespace tessera {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// A page that nobody holds is not free until it is recycled: its contents may still be wanted.
class PagePool {
 public:
  explicit PagePool(int pages) : holders_(pages) {
    for (PageId page = pages - 1; page >= 0; --page) free_.push_back(page);
  }

  int size() const { return static_cast<int>(holders_.size()); }
  int free_pages() const { return static_cast<int>(free_.size()); }
  bool held(PageId page) const { return holders_[page] > 0; }
  int holders(PageId page) const { return holders_[page]; }

  // A free page, of which there must be one, with one holder.
  PageId take() {
    const PageId page = free_.back();
    free_.pop_back();
    hold(page);
    return page;
  }
  void hold(PageId page) { ++holders_[page]; }
  void drop(PageId page) { --holders_[page]; }
  void recycle(PageId page) { free_.push_back(page); }

 private:
  std::vector<int> holders_;
  std::vector<PageId> free_;
};

}  // namespace tessera
