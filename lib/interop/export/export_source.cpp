#include "interop/export/export_source.hpp"

#include "aio/worker_group.hpp"
#include "checkpoint/read/load.hpp"
#include "checkpoint/write/sources.hpp"

namespace dscheckpoint::interop {
namespace {

class StoredSource final : public ExportSource {
public:
  explicit StoredSource(store::Stored stored) : stored_(std::move(stored)) {}

  [[nodiscard]] const Manifest& manifest() const override { return stored_.manifest; }
  [[nodiscard]] const aio::Path& path() const override { return stored_.directory; }

  void load(aio::Context& context, std::span<const Wanted> wanted,
            std::optional<Clip> clip) const override {
    checkpoint::Load load(stored_);
    if (clip) load.clip(clip->begin, clip->end);
    for (const Wanted& each : wanted) {
      each.file != nullptr ? load.add_file(*each.file, *each.target)
                           : load.add_tensor(*each.tensor, std::nullopt, *each.target, each.offset);
    }
    load.run(context);
  }

private:
  store::Stored stored_;
};

class ForeignSource final : public ExportSource {
public:
  ForeignSource(aio::Context& context, const ForeignPath& place)
      : path_(place.path), files_(context), contents_(open_foreign(files_, place)),
        manifest_(outline_of(contents_)) {
    for (const FileData& file : contents_.files)
      manifest_.metadata.insert(file.metadata.begin(), file.metadata.end());
  }

  [[nodiscard]] const Manifest& manifest() const override { return manifest_; }
  [[nodiscard]] const aio::Path& path() const override { return path_; }
  void confirm() const override { checkpoint::check_sources_unchanged(contents_); }

  // One thread takes a whole tensor: a compressed entry can only be read from its start.
  void load(aio::Context& context, std::span<const Wanted> wanted,
            std::optional<Clip> clip) const override {
    const Clip range = clip.value_or(Clip{0, UINT64_MAX});
    aio::WorkerGroup group(context, "convert", 0);
    group.for_each(
        wanted.size(), context.options().block_size_bytes,
        [&](std::size_t index, std::span<std::byte> buffer) {
          const Wanted& each = wanted[index];
          const Data& data =
              contents_
                  .tensors[each.tensor->alias_of.value_or(each.tensor - manifest_.tensors.data())]
                  .data;
          const std::uint64_t end = std::min(each.offset + data.size_bytes(), range.end);
          for (std::uint64_t at = std::max(each.offset, range.begin); at < end;
               at += buffer.size()) {
            const std::span bytes = buffer.first(std::min<std::uint64_t>(buffer.size(), end - at));
            data.read(at - each.offset, bytes);
            each.target->write(at, bytes);
            group.advance(bytes.size());
          }
        });
  }

private:
  aio::Path path_;
  OpenFiles files_;
  Contents contents_;
  Manifest manifest_;
};

} // namespace

std::unique_ptr<ExportSource> stored_source(store::Stored stored) {
  return std::make_unique<StoredSource>(std::move(stored));
}

std::unique_ptr<ExportSource> foreign_source(aio::Context& context, const ForeignPath& place) {
  return std::make_unique<ForeignSource>(context, place);
}

} // namespace dscheckpoint::interop
