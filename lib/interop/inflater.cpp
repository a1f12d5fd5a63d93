#include "interop/inflater.hpp"

#include "base/failure.hpp"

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

void Inflater::read(const Entry& entry, std::uint64_t offset, std::span<std::byte> out) {
  constexpr std::size_t most_cursors = 32;
  const std::lock_guard lock(mutex_);
  auto nearest = cursors_.end();
  for (auto cursor = cursors_.begin(); cursor != cursors_.end(); ++cursor) {
    if (cursor->entry() != &entry || cursor->position() > offset) continue;
    if (nearest == cursors_.end() || cursor->position() > nearest->position()) nearest = cursor;
  }
  // It is out of the list while it moves, so that one which fails is gone.
  std::list<Cursor> moving;
  if (nearest == cursors_.end()) {
    moving.emplace_back(entry);
  } else if (nearest->position() == offset) {
    moving.splice(moving.end(), cursors_, nearest);
  } else {
    moving.emplace_back(*nearest); // the original waits for the worker that was overtaken
  }
  moving.front().skip_to(file_, offset);
  moving.front().read(file_, out);
  if (moving.front().position() == entry.size_bytes) return;
  cursors_.splice(cursors_.begin(), moving);
  if (cursors_.size() > most_cursors) cursors_.pop_back();
}

} // namespace dscheckpoint::zip
