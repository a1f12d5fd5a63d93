#include "aio/fresh_memory.hpp"

#include "aio/system.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::aio {

void FreshMemory::add(std::span<std::byte> array) {
  prefer_huge_pages(array.data(), array.size());
  const auto begin = reinterpret_cast<std::uintptr_t>(array.data());
  const std::uintptr_t end = begin + array.size();
  const std::uintptr_t head_end = std::min<std::uintptr_t>(end, round_up(begin, huge_page_bytes));
  const std::uintptr_t tail = std::max<std::uintptr_t>(head_end, round_down(end, huge_page_bytes));
  if (begin < head_end)
    joints_[round_down(begin, huge_page_bytes)].covered_bytes += head_end - begin;
  if (tail < end) joints_[tail].covered_bytes += end - tail;
}

std::span<std::byte> FreshMemory::prepare(std::span<std::byte> bytes) {
  std::byte* to = bytes.data();
  const auto begin = reinterpret_cast<std::uintptr_t>(to);
  for (auto entry = joints_.lower_bound(round_down(begin, huge_page_bytes));
       merging_ && entry != joints_.end() && entry->first < begin + bytes.size(); ++entry) {
    Joint& joint = entry->second;
    if (joint.covered_bytes < huge_page_bytes / 8 * 7) continue; // the rest would be wasted
    const std::lock_guard lock(joint.mutex);
    if (std::exchange(joint.prepared, true)) continue;
    if (!merge_into_huge_page(to + static_cast<std::intptr_t>(entry->first - begin)))
      merging_ = false;
  }
  if (bytes.size() >= 4 * limits::page_bytes) prefault(to, bytes.size());
  return bytes;
}

} // namespace dscheckpoint::aio
