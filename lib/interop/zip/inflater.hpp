// Reads the deflated entries of one archive at any offset, in bounded memory.
#pragma once

#include "interop/zip/zip.hpp"

#include <list>
#include <mutex>

namespace dscheckpoint::zip {

// Deflate runs only forwards, and workers ask slightly out of order. So a few cursors are kept, and
// a read goes on from the nearest one before it. A read that has to skip leaves marks on
// its way, so that a later one need not start over. Threads may share it, and take turns.
class Inflater {
public:
  explicit Inflater(interop::Region file);
  ~Inflater();

  // The range lies inside the entry, which is located and stays where it is in memory.
  void read(const Entry& entry, std::uint64_t offset, std::span<std::byte> out);

private:
  class Cursor;

  void skip_and_mark(Cursor& cursor, std::uint64_t offset);

  interop::Region file_;
  std::mutex mutex_;
  std::list<Cursor> cursors_; // the latest first
  std::list<Cursor> marks_;   // likewise, but these never move
};

} // namespace dscheckpoint::zip
