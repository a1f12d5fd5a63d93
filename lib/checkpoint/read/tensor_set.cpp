#include "checkpoint/read/tensor_set.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// Describes the tensor as a U8 tensor, in which any byte range is a few boxes, even if it cuts an
// element. The innermost axis that the pieces divide becomes the last axis, counted in bytes.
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

// Returns a box of whole rows that holds the bytes [begin, end) of a tensor, and little else.
Box rows_around(const TensorInfo& tensor, std::uint64_t begin, std::uint64_t end) {
  const std::uint64_t bits = element_bits(tensor.dtype);
  Box first = format::box_from(tensor.shape, begin * 8 / bits, 1);
  const Box last = format::box_from(tensor.shape, (end * 8 - 1) / bits, 1);
  bool is_spread = false; // over several indexes of an earlier axis
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (is_spread) first.start[axis] = 0;
    first.shape[axis] = is_spread ? tensor.shape[axis] : last.start[axis] - first.start[axis] + 1;
    is_spread = is_spread || first.shape[axis] > 1;
  }
  return first;
}

class StoredTensors final : public TensorSet {
public:
  StoredTensors(aio::Context& context, store::Stored stored)
      : context_(context), stored_(std::move(stored)) {}

  [[nodiscard]] std::string_view format() const override { return native_format; }
  [[nodiscard]] const store::Place& path() const override { return stored_.directory; }
  [[nodiscard]] const Manifest& manifest() const override { return stored_.manifest; }
  [[nodiscard]] Manifest take_manifest() override { return std::move(stored_.manifest); }
  [[nodiscard]] std::unique_ptr<TensorSet> reopen(aio::Context& context) const override {
    return stored_tensors(context, stored_);
  }

  void load(std::span<const Wanted> wanted, std::optional<Clip> clip) const override {
    Load load(stored_, Targets::in_use);
    if (clip) load.clip(clip->begin, clip->end);
    run(load, wanted);
  }

  void load_confirmed(std::span<const Wanted> wanted, Targets targets) const override {
    Load load(stored_, targets);
    run(load, wanted);
  }

  void read(std::span<const TensorRange> ranges) const override {
    Load load(stored_, Targets::fresh);
    std::vector<PieceQuery> queries;
    std::vector<const TensorRange*> queried;
    for (const TensorRange& range : ranges) {
      if (range.tensor >= tensors().size()) {
        add_range(load, file_as_bytes(range.tensor - tensors().size()), range);
        continue;
      }
      const TensorInfo& tensor = tensors()[range.tensor];
      const std::uint64_t size = range.out.size_bytes();
      if (size == size_bytes(range.tensor)) {
        load.add_tensor(tensor, std::nullopt, range.out, 0);
      } else if (!tensor.tiling) {
        add_range(load, as_bytes(tensor), range);
      } else if (size > 0) {
        queries.push_back({&tensor, rows_around(tensor, range.offset, range.offset + size)});
        queried.push_back(&range);
      }
    }
    const std::vector<TensorInfo> found = find_pieces(context_, stored_, queries);
    for (std::size_t i = 0; i < found.size(); ++i) add_range(load, as_bytes(found[i]), *queried[i]);
    load.run(context_);
  }

  [[nodiscard]] Manifest with_all_pieces() const override {
    return checkpoint::with_all_pieces(context_, stored_);
  }

  [[nodiscard]] bool can_stream(std::size_t tensor) const override {
    constexpr std::uint64_t least_extent_bytes = std::uint64_t{64} << 20;
    const std::vector<Piece>& pieces = tensors()[tensor].pieces;
    return pieces.size() == 1 &&
           pieces[0].data.size() <= 2 + size_bytes(tensor) / least_extent_bytes;
  }

private:
  static void add_range(Load& load, const TensorInfo& bytes, const TensorRange& range) {
    const Target& target = range.out;
    for (std::uint64_t done = 0; done < target.size_bytes();) {
      const Box box =
          format::box_from(bytes.shape, range.offset + done, target.size_bytes() - done);
      load.add_tensor(bytes, box, target, done);
      done += byte_size(DType::u8, box.shape);
    }
  }

  [[nodiscard]] TensorInfo file_as_bytes(std::size_t index) const {
    const FileInfo& file = manifest().files[index];
    if (manifest().in_place) refuse("{} is a seal; name what it seals", to_utf8(path()));
    return {file.path, DType::u8, {own_bytes(manifest(), file)}, {{std::nullopt, file.data}}};
  }

  void run(Load& load, std::span<const Wanted> wanted) const {
    for (const Wanted& each : wanted) {
      if (each.file != nullptr) {
        load.add_file(*each.file, *each.target);
        continue;
      }
      const TensorInfo& tensor = tensors()[holder(*each.tensor)];
      about_tensor(each.tensor->name,
                   [&] { load.add_tensor(tensor, each.slice, *each.target, each.offset); });
    }
    load.run(context_);
  }

  aio::Context& context_;
  store::Stored stored_;
};

} // namespace

std::uint64_t own_bytes(const Manifest& manifest, const FileInfo& file) {
  std::uint64_t size_bytes = file.size_bytes;
  for (const std::size_t index : file.tensors) {
    size_bytes -= byte_size(manifest.tensors[index].dtype, manifest.tensors[index].shape);
  }
  return size_bytes;
}

std::unique_ptr<TensorSet> stored_tensors(aio::Context& context, store::Stored stored) {
  return std::make_unique<StoredTensors>(context, std::move(stored));
}

} // namespace dscheckpoint::checkpoint
