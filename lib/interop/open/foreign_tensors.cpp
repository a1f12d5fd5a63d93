#include "interop/open/foreign_tensors.hpp"

#include "aio/paths.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/load.hpp"
#include "checkpoint/write/sources.hpp"

#include <unordered_map>

namespace dscheckpoint::interop {
namespace {

// The tensors come in the order of `contents`, and then the aliases.
Manifest outline_of(const Contents& contents) {
  Manifest manifest{.metadata = contents.metadata, .state = contents.state};
  std::unordered_map<std::string_view, std::size_t> holders;
  for (const TensorData& tensor : contents.tensors) {
    holders.emplace(tensor.name, manifest.tensors.size());
    manifest.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  for (const Alias& alias : contents.aliases) {
    const std::size_t index = holders.at(alias.target);
    const TensorData& target = contents.tensors[index];
    holders.emplace(alias.name, index);
    manifest.tensors.push_back({alias.name, target.dtype, target.shape, {}, index});
  }
  for (const FileData& file : contents.files) {
    manifest.metadata.insert(file.metadata.begin(), file.metadata.end());
  }
  return manifest;
}

bool has_same_outline(const Manifest& one, const Manifest& other) {
  const auto traits = [](const TensorInfo& tensor) {
    return std::tie(tensor.name, tensor.dtype, tensor.shape, tensor.alias_of);
  };
  return one.state == other.state &&
         std::ranges::equal(one.tensors, other.tensors, {}, traits, traits);
}

// The cover of a tensor that is a plain range of a sealed file, or else null.
const Cover* cover_of(const Data& data) {
  const auto* file = dynamic_cast<const SourceFile*>(data.source());
  const Cover* cover = file != nullptr ? file->cover() : nullptr;
  return cover != nullptr && !cover->shards.empty() ? cover : nullptr;
}

// The manifest of a seal does not name the tensors of a private file, but the file's header does.
void name_tensors_hit(const Contents& contents, Fault& fault) {
  if (!fault.tensors.empty() || !fault.offset || fault.bytes_done) return;
  for (const TensorData& tensor : contents.tensors) {
    const Cover* cover = cover_of(tensor.data);
    const std::uint64_t start = tensor.data.source_offset();
    if (cover != nullptr && std::ranges::count(fault.files, cover->file->path) > 0 &&
        start < *fault.offset + fault.bytes_expected.value_or(0) &&
        *fault.offset < start + tensor.data.size_bytes()) {
      fault.tensors.push_back(tensor.name);
    }
  }
}

// The tensors that lie in the files of one cover. They go through the read pipeline of shards.
struct CoveredLoad {
  const Cover* cover;
  checkpoint::Load load;
};

// A tensor that has to be read through its Source.
struct SourceCopy {
  const Data* data;
  format::Overlap overlap; // of the whole tensor and the part that is wanted
  const Wanted* wanted;
};

class ForeignTensors final : public TensorSet {
public:
  ForeignTensors(aio::Context& context, ForeignPath place, OpenOptions options)
      : context_(context), place_(std::move(place)), options_(std::move(options)),
        status_(aio::path_status(context, place_.path)), files_(context, options_.caching),
        contents_(open_contents(files_, place_, options_.unknown)),
        manifest_(outline_of(contents_)) {
    files_.close_all();
  }

  [[nodiscard]] std::string_view format() const override {
    return place_.kind ? to_string(*place_.kind) : "folder";
  }
  [[nodiscard]] const store::Place& path() const override { return place_.path; }
  [[nodiscard]] const Manifest& manifest() const override { return manifest_; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(manifest_); }

  void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const override {
    load_from(contents_, wanted, clip.value_or(everything));
  }

  // One thread takes a whole range: a compressed entry can only be read from its start.
  void read(std::span<const checkpoint::TensorRange> ranges) const override {
    aio::WorkerGroup(context_, "load", 0).for_each(ranges.size(), 0, [&](std::size_t i, auto) {
      contents_.tensors[ranges[i].tensor].data.read(ranges[i].offset, ranges[i].out);
    });
  }

  void confirm() const override { confirm_in(contents_, {}); }

  void load_confirmed(std::span<const Wanted> wanted, checkpoint::Targets targets) const override {
    if (targets == checkpoint::Targets::in_use) {
      pass([&](const Contents& contents) { confirm_in(contents, wanted); });
    }
    pass([&](const Contents& contents) {
      load_from(contents, wanted, everything);
      confirm_in(contents, wanted);
    });
  }

private:
  static constexpr Clip everything{0, UINT64_MAX};

  [[nodiscard]] const Data& data_of(const Contents& contents, const Wanted& wanted) const {
    return contents.tensors[holder(static_cast<std::size_t>(wanted.tensor - tensors().data()))]
        .data;
  }

  // Confirms the files that hold the wanted tensors. A read that wants none returns only the state,
  // which may come from any of the files.
  void confirm_in(const Contents& contents, std::span<const Wanted> wanted) const {
    checkpoint::SourceCheck check;
    for (const Wanted& each : wanted) check(data_of(contents, each));
    if (!wanted.empty()) return;
    for (const TensorData& tensor : contents.tensors) check(tensor.data);
  }

  // A zip archive counts each byte towards its CRC only the first time that it is read. So a format
  // with a state, which may be such an archive, is parsed anew for each pass.
  void pass(const std::function<void(const Contents&)>& work) const {
    if (place_.kind && aio::status_if_present(context_, place_.path) != status_) fail_replaced();
    if (manifest_.state.empty()) {
      const std::unique_ptr<OpenFiles, void (*)(OpenFiles*)> closer(
          &files_, [](OpenFiles* files) { files->close_all(); });
      return work(contents_);
    }
    OpenFiles files(context_, options_.caching);
    const Contents contents = open_contents(files, place_, options_.unknown);
    if (!has_same_outline(outline_of(contents), manifest_)) fail_replaced();
    work(contents);
  }

  [[noreturn]] void fail_replaced() const {
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "it has changed since it was opened",
                      .operation = "read",
                      .path = to_utf8(place_.path),
                      .advice = "Open it again"});
  }

  void load_from(const Contents& contents, std::span<const Wanted> wanted, Clip clip) const {
    std::map<const store::Stored*, CoveredLoad> covered;
    std::vector<SourceCopy> copies;
    for (const Wanted& each : wanted) {
      const TensorInfo& tensor = *each.tensor;
      const Data& data = data_of(contents, each);
      const Cover* cover = cover_of(data);
      about_tensor(tensor.name, [&] {
        const Box whole = format::whole_box(tensor.shape);
        if (byte_size(tensor.dtype, each.slice.value_or(whole).shape) == 0) return;
        if (cover == nullptr) {
          const auto overlap =
              format::Overlap::between(whole, each.slice.value_or(whole), tensor.dtype);
          return copies.push_back({&data, overlap.value(), &each});
        }
        checkpoint::Load& load =
            covered
                .try_emplace(cover->stored.get(),
                             CoveredLoad{cover, checkpoint::Load(*cover->stored)})
                .first->second.load;
        const Piece piece{std::nullopt, cover->extents(data.source_offset(), data.size_bytes())};
        load.clip(clip.begin, clip.end);
        load.add_tensor({tensor.name, tensor.dtype, tensor.shape, {piece}}, each.slice,
                        *each.target, each.offset);
      });
    }
    for (auto& entry : covered) {
      CoveredLoad& part = entry.second;
      amending([&] { part.load.run(context_); },
               [&](Fault& fault) {
                 part.cover->advise(fault);
                 name_tensors_hit(contents, fault);
               });
    }
    copy_from_sources(copies, clip);
  }

  // One thread takes a whole tensor: a compressed entry can only be read from its start.
  void copy_from_sources(const std::vector<SourceCopy>& copies, Clip clip) const {
    if (copies.empty()) return;
    std::uint64_t total_bytes = 0;
    for (const SourceCopy& copy : copies) {
      const Wanted& each = *copy.wanted;
      total_bytes +=
          each.slice ? byte_size(each.tensor->dtype, each.slice->shape) : copy.data->size_bytes();
    }
    aio::WorkerGroup group(context_, "load", total_bytes);
    const auto copy_one = [&](std::size_t index, std::span<std::byte> buffer) {
      const SourceCopy& copy = copies[index];
      const Wanted& each = *copy.wanted;
      // Only the bytes of a whole tensor lie at the same offsets in its target.
      const Clip part = each.slice ? everything : clip;
      const std::uint64_t end =
          std::min(copy.data->size_bytes(), part.end - std::min(part.end, each.offset));
      for (std::uint64_t at = part.begin - std::min(part.begin, each.offset); at < end;
           at += buffer.size()) {
        const std::span bytes = buffer.first(std::min<std::uint64_t>(buffer.size(), end - at));
        if (!copy.overlap.touches(at, at + bytes.size())) continue;
        copy.data->read(at, bytes);
        copy.overlap.for_each(at, at + bytes.size(), [&](auto from, auto to, auto size) {
          each.target->write(each.offset + to, bytes.subspan(from - at, size));
          group.advance(size);
        });
      }
    };
    group.for_each(copies.size(), context_.options().block_size_bytes, copy_one);
  }

  aio::Context& context_;
  ForeignPath place_;
  OpenOptions options_;
  aio::FileStatus status_;
  mutable OpenFiles files_;
  Contents contents_;
  Manifest manifest_;
};

} // namespace

Contents open_contents(OpenFiles& files, const ForeignPath& place, const Unknown& unknown) {
  return place.kind ? open_foreign(files, place.path, *place.kind, unknown)
                    : open_folder(files, place.path);
}

std::unique_ptr<TensorSet> foreign_tensors(aio::Context& context, const ForeignPath& place,
                                           const OpenOptions& options) {
  return std::make_unique<ForeignTensors>(context, place, options);
}

} // namespace dscheckpoint::interop
