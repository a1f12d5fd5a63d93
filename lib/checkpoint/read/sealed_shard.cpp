#include "checkpoint/read/sealed_shard.hpp"

#include "base/numbers.hpp"
#include "format/shard.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

// Splits a range of a joined shard by the file that stores it, and calls visit(whether that is the
// sealed file, offset in that file, bytes) for each stretch. The padding is stored in neither file.
template <class Bytes, class Visit>
void for_each_stretch(const SealedPart& part, std::uint64_t offset, Bytes bytes, Visit visit) {
  const auto stretch = [&](bool in_file, std::uint64_t begin, std::uint64_t end,
                           std::uint64_t place) {
    const std::uint64_t from = std::max(begin, offset);
    const std::uint64_t to = std::min(end, offset + bytes.size());
    if (from < to) visit(in_file, place + (from - begin), bytes.subspan(from - offset, to - from));
  };
  constexpr std::uint64_t header = format::shard_header_bytes;
  stretch(false, 0, header, 0);
  stretch(true, header, header + part.size_bytes, part.offset);
  stretch(false, header + round_up(part.size_bytes), UINT64_MAX, header);
}

std::uint64_t size_present(const std::shared_ptr<store::Object>& object) {
  return object && object->status().regular ? object->status().size_bytes : 0;
}

class JoinedObject final : public store::Object {
public:
  JoinedObject(aio::Context& context, const store::Place& directory, const ShardInfo& shard)
      : part_(shard.sealed.value()), path_(store::sealed_path(directory, part_)),
        frame_(store::open_object(context, directory / shard.name, {.from_storage = true})),
        file_(store::open_sealed(context, directory, part_, {.from_storage = true})),
        status_{.size_bytes = shard.size_bytes} {}

  [[nodiscard]] const aio::Path& path() const override { return path_; }
  [[nodiscard]] const store::ObjectStatus& status() const override { return status_; }
  [[nodiscard]] std::uint64_t present_bytes() const {
    const std::uint64_t end = part_.offset + part_.size_bytes;
    return size_present(frame_) +
           round_up(std::clamp(size_present(file_), part_.offset, end) - part_.offset);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) override {
    std::ranges::fill(out, std::byte{0});
    for_each_stretch(part_, offset, out, [&](bool in_file, std::uint64_t at, auto bytes) {
      const std::shared_ptr<store::Object>& object = in_file ? file_ : frame_;
      const std::uint64_t size = size_present(object);
      if (at < size)
        object->read(at, bytes.first(std::min<std::uint64_t>(bytes.size(), size - at)));
    });
  }

private:
  SealedPart part_;
  aio::Path path_;
  std::shared_ptr<store::Object> frame_;
  std::shared_ptr<store::Object> file_;
  store::ObjectStatus status_;
};

class SplittingWriter final : public store::ObjectWriter {
public:
  SplittingWriter(SealedPart part, store::ObjectWriter& frame, store::ObjectWriter* file)
      : part_(std::move(part)), frame_(frame), file_(file) {}

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override {
    on_placed(end_);
    for_each_stretch(part_, end_, bytes, [&](bool in_file, std::uint64_t /*at*/, auto stretch) {
      if (store::ObjectWriter* out = in_file ? file_ : &frame_) out->append(stretch);
    });
    return std::exchange(end_, end_ + bytes.size());
  }

  void finish() override { frame_.finish(); }

private:
  SealedPart part_;
  store::ObjectWriter& frame_;
  store::ObjectWriter* file_;
  std::uint64_t end_ = 0;
};

} // namespace

JoinedShard join_sealed_shard(aio::Context& context, const store::Place& directory,
                              const ShardInfo& shard) {
  const auto object = std::make_shared<JoinedObject>(context, directory, shard);
  return {object, object->present_bytes()};
}

std::unique_ptr<store::ObjectWriter>
split_sealed_shard(const SealedPart& part, store::ObjectWriter& frame, store::ObjectWriter* file) {
  return std::make_unique<SplittingWriter>(part, frame, file);
}

} // namespace dscheckpoint::checkpoint
