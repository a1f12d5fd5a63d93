#include "interop/open/foreign_tensors.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "checkpoint/write/sources.hpp"
#include "interop/import/piece_load.hpp"

#include <set>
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
        status_(source_status(context, place_.path)), files_(context),
        contents_(open_contents(files_, place_, options_.unknown)),
        manifest_(outline_of(contents_)) {
    files_.close_all();
  }

  [[nodiscard]] std::string_view format() const override {
    return place_.kind ? to_string(*place_.kind) : "folder";
  }
  [[nodiscard]] const store::Place& path() const override { return place_.path; }
  [[nodiscard]] const Manifest& manifest() const override { return manifest_; }
  [[nodiscard]] const Contents* foreign_contents() const override { return &contents_; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(manifest_); }

  [[nodiscard]] std::unique_ptr<TensorSet> reopen(aio::Context& context) const override {
    auto set = std::make_unique<ForeignTensors>(context, place_, options_);
    if (set->status_ != status_ || !has_same_outline(set->manifest_, manifest_)) fail_replaced();
    return set;
  }

  // With a clip, the pipeline could not tell which bytes of a zip entry it has delivered.
  void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const override {
    const Closer closer = close_at_end();
    PieceLoad load(context_, checkpoint::Targets::in_use);
    if (clip) load.clip(clip->begin, clip->end);
    std::vector<Wanted> others;
    for (const Wanted& each : wanted) {
      const std::vector<PlainPiece> pieces = plain_pieces_of(data_of(contents_, each));
      const bool has_crc = std::ranges::any_of(pieces, &PlainPiece::archive);
      if (pieces.empty() || (has_crc && (clip || each.slice))) {
        others.push_back(each);
        continue;
      }
      add(load, each, pieces);
      for (const PlainPiece& piece : pieces) load.count(piece);
    }
    load.run();
    copy_from_sources(contents_, others, clip.value_or(everything));
  }

  void read(std::span<const checkpoint::TensorRange> ranges) const override {
    const Closer closer = close_at_end();
    PieceLoad load(context_, checkpoint::Targets::fresh);
    std::vector<std::pair<Data, std::span<std::byte>>> others;
    for (const checkpoint::TensorRange& range : ranges) {
      const std::uint64_t size_bytes = range.out.size_bytes();
      const Data data = contents_.tensors[range.tensor].data.slice(range.offset, size_bytes);
      const std::vector<PlainPiece> pieces = plain_pieces_of(data);
      if (pieces.size() != 1) {
        others.emplace_back(data, range.out.lend(0, size_bytes));
        continue;
      }
      load.add_bytes(pieces.front(), range.out);
      load.count(pieces.front());
    }
    load.run();
    // One thread takes a whole range: a compressed entry can only be read from its start.
    aio::WorkerGroup(context_, "load", 0).for_each(others.size(), 0, [&](std::size_t i, auto) {
      others[i].first.read(0, others[i].second);
    });
  }

  [[nodiscard]] bool can_stream(std::size_t tensor) const override {
    return plain_pieces_of(contents_.tensors[tensor].data).size() == 1;
  }

  void confirm() const override {
    const Closer closer = close_at_end();
    checkpoint::SourceCheck check;
    for (const TensorData& tensor : contents_.tensors) check(tensor.data);
  }

  void load_confirmed(std::span<const Wanted> wanted, checkpoint::Targets targets) const override {
    if (place_.kind && find_source(context_, place_.path) != status_) fail_replaced();
    const Closer closer = close_at_end();
    // A read that wants no tensor returns only the state, which may come from any of the files.
    if (wanted.empty()) return confirm();
    Division division;
    for (const Wanted& each : wanted) {
      std::vector<PlainPiece> pieces = plain_pieces_of(data_of(contents_, each));
      if (!pieces.empty()) {
        division.plain.emplace_back(&each, std::move(pieces));
      } else if (wanted_bytes(each) > 0) {
        division.others.push_back(each);
      } else {
        checkpoint::SourceCheck()(data_of(contents_, each));
      }
    }
    if (targets == checkpoint::Targets::in_use) pass(division, std::nullopt);
    pass(division, targets);
  }

private:
  static constexpr Clip everything{0, UINT64_MAX};

  // A conversion may read more sets than a process can have files open.
  using Closer = std::unique_ptr<OpenFiles, void (*)(OpenFiles*)>;
  [[nodiscard]] Closer close_at_end() const {
    return {&files_, [](OpenFiles* files) { files->close_all(); }};
  }

  // The tensors that the pipeline can read, and those that have to be read through their Sources.
  struct Division {
    std::vector<std::pair<const Wanted*, std::vector<PlainPiece>>> plain;
    std::vector<Wanted> others;
  };

  static std::uint64_t wanted_bytes(const Wanted& wanted) {
    return byte_size(wanted.tensor->dtype,
                     wanted.slice ? wanted.slice->shape : wanted.tensor->shape);
  }

  [[nodiscard]] const Data& data_of(const Contents& contents, const Wanted& wanted) const {
    return contents.tensors[holder(*wanted.tensor)].data;
  }

  static void add(PieceLoad& load, const Wanted& wanted, const std::vector<PlainPiece>& pieces) {
    about_tensor(wanted.tensor->name, [&] {
      for (const PlainPiece& piece : pieces) {
        load.add_piece(*wanted.tensor, piece, wanted.slice, *wanted.target, wanted.offset);
      }
    });
  }

  // Checks every checksum that covers the tensors. With `targets`, it also delivers them.
  void pass(const Division& division, std::optional<checkpoint::Targets> targets) const {
    PieceLoad load(context_, targets.value_or(checkpoint::Targets::in_use));
    std::set<const SourceFile*> files;
    for (const auto& [wanted, pieces] : division.plain) {
      if (targets) add(load, *wanted, pieces);
      for (const PlainPiece& piece : pieces) {
        if (is_needed(*wanted, piece)) load.check_entry(piece);
        files.insert(piece.file);
      }
    }
    load.run();
    for (const SourceFile* file : files) file->check_unchanged();
    if (division.others.empty()) return;
    with_uncounted_sources([&](const Contents& contents) {
      copy_from_sources(contents, division.others, everything, targets.has_value());
      checkpoint::SourceCheck check;
      for (const Wanted& each : division.others) check(data_of(contents, each));
    });
  }

  static bool is_needed(const Wanted& wanted, const PlainPiece& piece) {
    return !wanted.slice || !piece.box ||
           format::Overlap::between(*piece.box, *wanted.slice, wanted.tensor->dtype);
  }

  // A zip archive counts each byte towards its CRC only the first time that it is read. So a format
  // with a state, which may be such an archive, is parsed anew.
  void with_uncounted_sources(const std::function<void(const Contents&)>& work) const {
    if (manifest_.state.empty()) return work(contents_);
    OpenFiles files(context_);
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

  // One thread takes a whole tensor: a compressed entry can only be read from its start.
  void copy_from_sources(const Contents& contents, std::span<const Wanted> wanted, Clip clip,
                         bool delivers = true) const {
    std::vector<SourceCopy> copies;
    std::uint64_t total_bytes = 0;
    for (const Wanted& each : wanted) {
      if (wanted_bytes(each) == 0) continue;
      total_bytes += wanted_bytes(each);
      const Box whole = format::whole_box(each.tensor->shape);
      about_tensor(each.tensor->name, [&] {
        const auto overlap =
            format::Overlap::between(whole, each.slice.value_or(whole), each.tensor->dtype);
        copies.push_back({&data_of(contents, each), overlap.value(), &each});
      });
    }
    if (copies.empty()) return;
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
        if (!delivers) continue;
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
