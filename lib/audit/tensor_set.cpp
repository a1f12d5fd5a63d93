#include "audit/tensor_set.hpp"

#include "aio/paths.hpp"
#include "aio/worker_group.hpp"
#include "audit/walk.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/load.hpp"
#include "checkpoint/write/sources.hpp"
#include "dscheckpoint/audit.hpp"
#include "interop/safetensors/safetensors.hpp"

namespace dscheckpoint::auditing {
namespace {

// The same bytes as a U8 tensor, in which every range of bytes is a few boxes, even where it would
// cut an element. The innermost axis that pieces divide becomes the last, and is counted in bytes.
TensorInfo as_bytes(const TensorInfo& tensor) {
  std::size_t last = 0;
  for (const Piece& piece : tensor.pieces) {
    for (std::size_t axis = last; piece.box && !piece.data.empty() && axis < tensor.shape.size();
         ++axis) {
      if (piece.box->shape[axis] != tensor.shape[axis]) last = axis;
    }
  }
  std::uint64_t step_bits = element_bits(tensor.dtype);
  for (std::size_t axis = last + 1; axis < tensor.shape.size(); ++axis) {
    step_bits *= tensor.shape[axis];
  }
  const auto fold = [&](Shape lengths) {
    lengths.resize(last + 1);
    lengths.back() = lengths.back() * step_bits / 8;
    return lengths;
  };
  TensorInfo out{tensor.name, DType::u8, fold(tensor.shape)};
  for (const Piece& piece : tensor.pieces) {
    if (piece.data.empty()) continue;
    out.pieces.push_back(piece);
    if (piece.box) out.pieces.back().box = Box{fold(piece.box->start), fold(piece.box->shape)};
  }
  return out;
}

// The largest box that starts at the row-major element `first`, and has at most `most` elements
// with no gap between them.
Box box_from(const Shape& shape, std::uint64_t first, std::uint64_t most) {
  Box box{Shape(shape.size()), Shape(shape.size(), 1)};
  bool growing = true;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    box.start[axis] = first % shape[axis];
    first /= shape[axis];
    if (!growing) continue;
    box.shape[axis] = std::min(most, shape[axis] - box.start[axis]);
    growing = box.shape[axis] == shape[axis];
    most /= shape[axis];
  }
  return box;
}

class StoredTensors final : public TensorSet {
public:
  StoredTensors(aio::Context& context, const aio::Path& directory)
      : context_(context), stored_(store::open_stored(context, directory)) {}

  [[nodiscard]] std::string_view format() const override { return native_format; }
  [[nodiscard]] const Manifest& manifest() const override { return stored_.manifest; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(stored_.manifest); }
  void confirm() const override {} // each block was checked as it was read

  void read(std::span<const TensorRange> ranges) override {
    checkpoint::Load load(stored_);
    std::deque<Target> targets;
    for (const TensorRange& range : ranges) {
      const Target& target = targets.emplace_back(range.out.data(), range.out.size());
      if (range.out.size() == size_bytes(range.tensor)) {
        load.add_tensor(tensors()[range.tensor], std::nullopt, target, 0);
        continue;
      }
      const TensorInfo bytes = as_bytes(tensors()[range.tensor]);
      for (std::uint64_t done = 0; done < range.out.size();) {
        const Box box = box_from(bytes.shape, range.offset + done, range.out.size() - done);
        load.add_tensor(bytes, box, target, done);
        done += byte_size(DType::u8, box.shape);
      }
    }
    load.run(context_);
  }

  [[nodiscard]] bool can_stream(std::size_t tensor) const override {
    constexpr std::uint64_t least_extent_bytes = std::uint64_t{64} << 20;
    const std::vector<Piece>& pieces = tensors()[tensor].pieces;
    return pieces.size() == 1 &&
           pieces[0].data.size() <= 2 + size_bytes(tensor) / least_extent_bytes;
  }

  void stream(const std::vector<std::pair<std::size_t, Target>>& wanted) override {
    checkpoint::Load load(stored_);
    for (const auto& [tensor, target] : wanted) {
      load.add_tensor(tensors()[tensor], std::nullopt, target, 0);
    }
    load.run(context_);
  }

private:
  aio::Context& context_;
  store::Stored stored_;
};

class ForeignTensors final : public TensorSet {
public:
  ForeignTensors(aio::Context& context, const interop::ForeignPath& place)
      : files_(context, aio::Caching::direct),
        format_(place.kind ? to_string(*place.kind) : "folder"),
        contents_(open_foreign(files_, place)), manifest_(interop::outline_of(contents_)) {}

  [[nodiscard]] std::string_view format() const override { return format_; }
  [[nodiscard]] const Manifest& manifest() const override { return manifest_; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(manifest_); }
  void confirm() const override { checkpoint::check_sources_unchanged(contents_); }

  // One thread takes a whole range: a compressed entry can only be read from its start.
  void read(std::span<const TensorRange> ranges) override {
    aio::WorkerGroup(files_.context(), "load", 0)
        .for_each(ranges.size(), 0, [&](std::size_t i, auto) {
          contents_.tensors[ranges[i].tensor].data.read(ranges[i].offset, ranges[i].out);
        });
  }

private:
  interop::OpenFiles files_;
  std::string_view format_;
  Contents contents_;
  Manifest manifest_;
};

IoOptions reporting(IoOptions options, const std::optional<Progress>& overall) {
  if (!options.on_progress) return options;
  options.on_progress = [&overall, inner = std::move(options.on_progress)](const Progress& own) {
    inner(overall.value_or(own));
  };
  return options;
}

} // namespace

Session::Session(const IoOptions& options) : context(reporting(options, overall)) {
  context.reuse_buffers();
}

std::unique_ptr<TensorSet> open_tensors(aio::Context& context, const aio::Path& file,
                                        interop::ForeignKind kind) {
  return std::make_unique<ForeignTensors>(context, interop::ForeignPath{file, kind});
}

std::optional<interop::ForeignPath> find_foreign(aio::Context& context, const aio::Path& path) {
  using interop::ForeignPath;
  if (!store::is_file_path(path)) return std::nullopt;
  if (aio::path_status(context, path).type != aio::FileType::directory) {
    return ForeignPath{path, named_file_kind(context, path)};
  }
  // A checkpoint can be read without the right to list its folder.
  if (starts_like_manifest(context, path)) return std::nullopt;
  const std::vector<std::string> names = aio::list_directory(context, path);
  if (holds_checkpoint(context, path, names)) return std::nullopt;
  const std::optional<interop::ForeignKind> kind = interop::recognise_folder(context, path, names);
  if (kind == interop::ForeignKind::dcp || kind == interop::ForeignKind::orbax)
    return ForeignPath{path, kind};
  if (std::ranges::any_of(names,
                          [](auto& name) { return name.ends_with(safetensors::extension); })) {
    return ForeignPath{path, std::nullopt};
  }
  for (const char* weights : {"pytorch_model.bin.index.json", "pytorch_model.bin"}) {
    if (std::ranges::find(names, weights) != names.end())
      return find_foreign(context, path / weights);
  }
  const auto other = std::ranges::find_if(names, interop::has_foreign_name);
  if (other == names.end()) return std::nullopt;
  amending([&] { store::open_stored(context, path); },
           [&](Fault& fault) {
             if (fault.kind != ErrorKind::incomplete) return;
             fault.advice = text("Name one of its files, such as {}", quote(*other));
           });
  return std::nullopt;
}

std::unique_ptr<TensorSet> open_tensors(aio::Context& context, const aio::Path& path) {
  if (const auto place = find_foreign(context, path))
    return std::make_unique<ForeignTensors>(context, *place);
  return std::make_unique<StoredTensors>(context, path);
}

void refuse_no_tensors(const aio::Path& path, std::string_view operation) {
  throw Error(Fault{.kind = ErrorKind::usage,
                    .cause = "it holds no tensors, and only tensors count here",
                    .operation = std::string(operation),
                    .path = to_utf8(path),
                    .advice = "If it has attached files, load them and use those"});
}

} // namespace dscheckpoint::auditing
