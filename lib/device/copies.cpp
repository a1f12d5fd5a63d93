#include "device/copies.hpp"

#include "base/numbers.hpp"
#include "device/range.hpp"

#include <algorithm>
#include <typeinfo>
#include <utility>

namespace dscheckpoint::device {
namespace {

template <class Any> const Range* as_range(const Any* any) {
  return any != nullptr && typeid(*any) == typeid(Range) ? static_cast<const Range*>(any) : nullptr;
}

// Adds `row` to `rows` if one call can copy them all. Slices and strided views have many rows.
bool extend(Copy& rows, const Copy& row) {
  constexpr std::size_t most_pitch = INT32_MAX; // on every device since 2010
  if (row.direction != rows.direction || row.width != rows.width) return false;
  const std::size_t device_distance = row.device - rows.device;
  const std::size_t host_distance =
      reinterpret_cast<std::uintptr_t>(row.host) - reinterpret_cast<std::uintptr_t>(rows.host);
  if (rows.height == 1) {
    const auto [least, most] = std::minmax(device_distance, host_distance);
    if (least < row.width || most > most_pitch) return false;
    rows.device_pitch = device_distance;
    rows.host_pitch = host_distance;
  } else if (device_distance != rows.height * rows.device_pitch ||
             host_distance != rows.height * rows.host_pitch) {
    return false;
  }
  ++rows.height;
  return true;
}

} // namespace

class Copies::Queued {
public:
  ~Queued() {
    for (const Stream* stream : busy_) stream->drain();
  }

  void add(const Range& range, Direction direction, std::uint64_t offset,
           std::span<std::byte> host) {
    const Copy row{direction, range.address() + offset, host.data(), host.size()};
    const bool in_pinned = !pinned_.empty() && !std::less()(host.data(), pinned_.data()) &&
                           std::less()(host.data(), std::to_address(pinned_.end()));
    // Rows that are not pinned lie in one staging area, which belongs to their range.
    if (range_ == &range && (in_pinned || pinned_.empty()) && extend(rows_, row)) return;
    start();
    if (!in_pinned) pinned_ = range.stream().pin(host.data());
    range_ = &range;
    rows_ = row;
  }

  void wait() {
    start();
    for (; !busy_.empty(); busy_.pop_back()) busy_.back()->wait();
  }

private:
  void start() {
    if (range_ == nullptr) return;
    const Stream& stream = std::exchange(range_, nullptr)->stream();
    if (std::ranges::find(busy_, &stream) == busy_.end()) busy_.push_back(&stream);
    stream.start(rows_);
  }

  const Range* range_ = nullptr; // of `rows_`, which have not been started
  Copy rows_{};
  std::span<std::byte> pinned_;
  std::vector<const Stream*> busy_;
};

Copies::Copies() = default;
Copies::~Copies() = default;

Copies::Queued& Copies::queued() {
  if (!queued_) queued_ = std::make_unique<Queued>();
  return *queued_;
}

void Copies::read(const Data& data, std::uint64_t offset, std::span<std::byte> out) {
  if (as_range(data.source()) == nullptr || !fits(offset, out.size(), data.size_bytes())) {
    return data.read(offset, out);
  }
  read(*data.source(), data.source_offset() + offset, out);
}

void Copies::read(const Source& source, std::uint64_t offset, std::span<std::byte> out) {
  const Range* range = as_range(&source);
  if (range == nullptr) return source.read(offset, out);
  if (!out.empty()) queued().add(*range, Direction::to_host, offset, out);
}

void Copies::write(const Target& target, std::uint64_t offset, std::span<const std::byte> bytes) {
  if (as_range(target.sink()) == nullptr || !fits(offset, bytes.size(), target.size_bytes())) {
    return target.write(offset, bytes);
  }
  write(*target.sink(), target.sink_offset() + offset, bytes);
}

void Copies::write(Sink& sink, std::uint64_t offset, std::span<const std::byte> bytes) {
  const Range* range = as_range(&sink);
  if (range == nullptr) return sink.write(offset, bytes);
  if (bytes.empty()) return;
  queued().add(*range, Direction::to_device, offset,
               {const_cast<std::byte*>(bytes.data()), bytes.size()});
}

void Copies::wait() {
  if (queued_) queued_->wait();
}

} // namespace dscheckpoint::device
