// Reads the deflated entries of one archive at any offset, in bounded memory.
#pragma once

#include "interop/zip.hpp"

#include <list>
#include <mutex>

namespace dscheckpoint::zip {

// Deflate runs only forwards, and workers ask slightly out of order. So a few cursors are kept, and
// a read goes on from the nearest one before it. Threads may share it, and take turns.
class Inflater {
public:
  explicit Inflater(interop::Region file);
  ~Inflater();

  // The range lies inside the entry, which is located and stays where it is in memory.
  void read(const Entry& entry, std::uint64_t offset, std::span<std::byte> out);

private:
  class Cursor;

  interop::Region file_;
  std::mutex mutex_;
  std::list<Cursor> cursors_; // the latest first
};

} // namespace dscheckpoint::zip
