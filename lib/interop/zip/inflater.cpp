#include "interop/zip/inflater.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <zlib.h>

namespace dscheckpoint::zip {

class Inflater::Cursor {
public:
  explicit Cursor(const Entry& entry) : entry_(&entry) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Cursor(const Cursor& other)
      : entry_(other.entry_), position_(other.position_), taken_(other.taken_),
        input_(other.input_), input_used_(other.input_used_), ended_(other.ended_) {
    if (inflateCopy(&stream_, const_cast<z_stream*>(&other.stream_)) != Z_OK) {
      throw std::bad_alloc();
    }
  }
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() { inflateEnd(&stream_); }

  [[nodiscard]] const Entry* entry() const { return entry_; }
  [[nodiscard]] std::uint64_t position() const { return position_; }

  void drop_input() {
    taken_ -= input_.size() - input_used_;
    std::string().swap(input_);
    input_used_ = 0;
  }

  void skip_to(const interop::Region& file, std::uint64_t offset) {
    std::vector<std::byte> unused(std::min(offset - position_, step_bytes));
    while (position_ < offset) {
      read(file, std::span(unused).first(std::min(offset - position_, step_bytes)));
    }
  }

  void read(const interop::Region& file, std::span<std::byte> out) {
    while (!out.empty()) {
      if (ended_) fail_entry("it is shorter than the zip directory says");
      const std::size_t made = step(file, out);
      position_ += made;
      out = out.subspan(made);
    }
    while (position_ == entry_->size_bytes && !ended_) {
      std::byte excess{};
      if (step(file, {&excess, 1}) > 0) fail_entry("it is longer than the zip directory says");
    }
  }

private:
  static constexpr std::uint64_t step_bytes = 64 << 10;

  std::size_t step(const interop::Region& file, std::span<std::byte> out) {
    if (input_used_ == input_.size()) {
      // Often only the header of an entry is wanted.
      const std::uint64_t wanted = taken_ == 0 ? step_bytes / 16 : step_bytes;
      input_ = file.part(entry_->data_offset, entry_->stored_bytes).read_text(taken_, wanted);
      taken_ += input_.size();
      input_used_ = 0;
    }
    const auto room = static_cast<uInt>(std::min<std::size_t>(out.size(), std::size_t{1} << 30));
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data()) + input_used_;
    stream_.avail_in = static_cast<uInt>(input_.size() - input_used_);
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = room;
    const int result = inflate(&stream_, Z_NO_FLUSH);
    if (result == Z_MEM_ERROR) throw std::bad_alloc();
    if (result != Z_OK && result != Z_STREAM_END) {
      fail_entry(stream_.msg != nullptr ? stream_.msg : "it breaks off");
    }
    ended_ = result == Z_STREAM_END;
    input_used_ = input_.size() - stream_.avail_in;
    return room - stream_.avail_out;
  }

  [[noreturn]] void fail_entry(std::string_view why) const {
    throw Error(
        Fault{.kind = ErrorKind::damaged,
              .cause = text("the entry {} cannot be inflated: {}", quote(entry_->name), why),
              .offset = entry_->data_offset,
              .files = {entry_->name}});
  }

  const Entry* entry_;
  z_stream stream_{};
  std::uint64_t position_ = 0; // in the inflated bytes
  std::uint64_t taken_ = 0;    // of the stored bytes, into input_
  std::string input_;
  std::size_t input_used_ = 0;
  bool ended_ = false;
};

Inflater::Inflater(interop::Region file) : file_(std::move(file)) {}
Inflater::~Inflater() = default;

void Inflater::skip_and_mark(Cursor& cursor, std::uint64_t offset) {
  constexpr std::size_t most_marks = 512; // of about 40 KiB each
  const std::uint64_t spacing =
      std::max<std::uint64_t>(256 << 10, cursor.entry()->size_bytes / (most_marks / 2));
  for (std::uint64_t mark = round_up(cursor.position() + 1, spacing); mark <= offset;
       mark += spacing) {
    cursor.skip_to(file_, mark);
    marks_.emplace_front(cursor).drop_input();
    if (marks_.size() > most_marks) marks_.pop_back();
  }
  cursor.skip_to(file_, offset);
}

void Inflater::read(const Entry& entry, std::uint64_t offset, std::span<std::byte> out) {
  constexpr std::size_t most_cursors = 32;
  const std::lock_guard lock(mutex_);
  const Cursor* nearest = nullptr;
  const auto search = [&](const std::list<Cursor>& list) {
    for (const Cursor& cursor : list) {
      if (cursor.entry() != &entry || cursor.position() > offset) continue;
      if (nearest == nullptr || cursor.position() > nearest->position()) nearest = &cursor;
    }
  };
  // It is out of the list while it moves, so that one which fails is gone.
  std::list<Cursor> moving;
  const auto waiting = std::ranges::find_if(cursors_, [&](const Cursor& cursor) {
    return cursor.entry() == &entry && cursor.position() == offset;
  });
  if (waiting != cursors_.end()) {
    moving.splice(moving.end(), cursors_, waiting);
  } else {
    search(cursors_);
    search(marks_);
    // The original waits for the worker that was overtaken.
    nearest != nullptr ? moving.emplace_back(*nearest) : moving.emplace_back(entry);
    skip_and_mark(moving.front(), offset);
  }
  moving.front().read(file_, out);
  if (moving.front().position() == entry.size_bytes) return;
  cursors_.splice(cursors_.begin(), moving);
  if (cursors_.size() > most_cursors) cursors_.pop_back();
}

} // namespace dscheckpoint::zip
