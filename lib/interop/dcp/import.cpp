// A DCP folder as whole tensors and one state.
#include "format/box.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/import/convert.hpp"
#include "interop/sources.hpp"
#include "interop/torch/torch_state.hpp"

#include <set>

namespace dscheckpoint::interop::dcp {
namespace {

// The row-major bytes of a tensor, from those of pieces that tile it.
class Assembled final : public FileBackedSource {
public:
  void add(const Box& box, format::Overlap place, Data bytes) {
    boxes_.push_back(box);
    size_bytes_ += bytes.size_bytes();
    pieces_.emplace_back(std::move(place), std::move(bytes));
  }

  [[nodiscard]] std::vector<PlainPiece> plain_pieces(std::uint64_t offset,
                                                     std::uint64_t size_bytes) const override {
    if (pieces_.size() == 1) return plain_pieces_of(pieces_[0].second.slice(offset, size_bytes));
    std::vector<PlainPiece> all;
    for (std::size_t i = 0; i < pieces_.size() && size_bytes == size_bytes_; ++i) {
      const std::vector<PlainPiece> own = plain_pieces_of(pieces_[i].second);
      if (own.size() != 1) return {};
      all.push_back(own.front());
      all.back().box = boxes_[i];
    }
    return all;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::vector<std::byte> buffer;
    for (const auto& [place, piece] : pieces_) {
      // What a range of the whole takes from a piece is one range of that piece.
      std::optional<std::uint64_t> first;
      std::uint64_t start = 0;
      std::uint64_t last = 0;
      std::uint64_t size = 0;
      place.for_each(offset, offset + out.size(), [&](auto whole, auto own, auto run_bytes) {
        if (!first) std::tie(first, start) = std::pair(own, whole);
        last = whole + run_bytes;
        size += run_bytes;
      });
      if (!first) continue;
      if (last - start == size) {
        piece.read(*first, out.subspan(start - offset, size));
        continue;
      }
      buffer.resize(size);
      piece.read(*first, buffer);
      place.for_each(offset, offset + out.size(), [&](auto whole, auto own, auto run_bytes) {
        std::copy_n(&buffer[own - *first], run_bytes, &out[whole - offset]);
      });
    }
  }

  void check_unchanged() const override {
    for (const auto& piece : pieces_) piece.second.source()->check_unchanged();
  }

private:
  std::vector<std::pair<format::Overlap, Data>> pieces_;
  std::vector<Box> boxes_; // of the pieces
  std::uint64_t size_bytes_ = 0;
};

// The nesting that the planner has flattened.
struct Node {
  using Key = std::variant<std::string, std::uint64_t>;
  const Entry* entry = nullptr;
  std::vector<Key> keys; // in the order of saving
  std::map<Key, std::unique_ptr<Node>> children;
};

class Importer {
public:
  Importer(OpenFiles& files, const aio::Path& folder, StateBuilder& out)
      : files_(files), folder_(folder), out_(out) {}

  void run() {
    std::vector<std::shared_ptr<SourceFile>> metadata;
    const std::vector<Entry> entries =
        read_metadata(files_.context(), folder_, [&](const aio::Path& path) {
          return whole_file(metadata.emplace_back(
              std::make_shared<SourceFile>(files_, path, source_status(files_.context(), path))));
        });
    for (const auto& file : metadata) file->check_unchanged();
    Node root;
    for (const Entry& entry : entries) {
      Node* node = &root;
      for (const Node::Key& key : entry.path) {
        std::unique_ptr<Node>& child = node->children[key];
        if (!child) node->keys.push_back(key);
        if (!child) child = std::make_unique<Node>();
        node = child.get();
      }
      if (std::exchange(node->entry, &entry) != nullptr)
        malformed("{} has the place of another value", quote(entry.name));
    }
    write(root);
  }

private:
  void write(const Node& node) {
    if (node.entry != nullptr && !node.keys.empty())
      malformed("{} holds other values", quote(node.entry->name));
    if (node.entry != nullptr) {
      const Entry& entry = *node.entry;
      return about_tensor(entry.name,
                          [&] { entry.is_tensor ? write_tensor(entry) : write_value(entry); });
    }
    const auto is_position = [](const Node::Key& key) { return key.index() == 1; };
    if (!node.keys.empty() && std::ranges::all_of(node.keys, is_position)) return write_list(node);
    out_.tree.begin_items("dict");
    for (const Node::Key& key : node.keys) {
      is_position(key) ? out_.tree.whole(std::get<1>(key)) : out_.tree.string(std::get<0>(key));
      write(*node.children.at(key));
    }
    out_.tree.end_items();
  }

  // The planner leaves out an empty dictionary, and torch puts None in its place.
  void write_list(const Node& node) {
    out_.tree.begin_array();
    std::uint64_t position = 0;
    for (const auto& [key, child] : node.children) {
      for (; position < std::get<1>(key); ++position) {
        check_limit("the count of gaps in lists", ++gap_count_, limits::max_tensors);
        out_.tree.null();
      }
      write(*child);
      ++position;
    }
    out_.tree.end_array();
  }

  // Calls `use` with the item's archive, which is null if the item has none, and its own bytes.
  void with_item(const Entry& entry, const Item& item,
                 const std::function<void(Archive*, const Region&)>& use) {
    const aio::Path path = aio::path_below(folder_, item.file);
    std::shared_ptr<SourceFile>& source = sources_[item.file];
    if (!source)
      source = std::make_shared<SourceFile>(files_, path, data_status(files_.context(), path));
    parsing(path, download_advice, [&] {
      if (item.transformed) refuse("it was written through an extension, such as compression");
      const Region file = whole_file(source);
      std::optional<std::vector<zip::Entry>> entries = find_zip(file, entry, item);
      const Region own = file.part(item.offset, item.size_bytes);
      if (!entries) return use(nullptr, own);
      const bool has_crcs = torch::has_crcs(*entries);
      const auto archive =
          std::make_shared<Archive>(files_.context(), path, file, std::move(*entries), has_crcs);
      use(archive.get(), own);
      archive->confirm_unused();
    });
  }

  void write_value(const Entry& entry) {
    with_item(entry, entry.items.front(), [&](Archive* archive, const Region& own) {
      if (archive != nullptr) {
        return torch::StateWriter(out_, torch::open_zipped(*archive, out_.poll), entry.name)
            .write_root();
      }
      const std::string name = out_.add_tensor(entry.name, DType::u8, {own.size_bytes}, own);
      out_.tree.text_node("blob", name);
    });
  }

  // A piece that is not row-major also gives its strides to `whole`, which then has the same order
  // of dimensions.
  Data piece_of(const Entry& entry, const Item& item, ArrayView& whole) {
    Data bytes;
    with_item(entry, item, [&](Archive* archive, const Region& own) {
      bytes = own.data();
      if (archive == nullptr) return;
      const torch::Container file = torch::open_zipped(*archive, out_.poll);
      const std::optional<torch::Tensor> tensor = torch::parse_tensor(*file.root);
      if (!tensor) refuse("it is no dense tensor, and cannot be represented");
      if (tensor->dtype != entry.dtype || tensor->view.shape != item.box.shape) {
        malformed("a piece is not what the metadata says");
      }
      file.note_tensor(tensor->storage.key, entry.name);
      const bool has_every_axis = std::ranges::equal(
          item.box.shape, entry.shape, [](auto own, auto all) { return own > 1 || own == all; });
      if (has_every_axis && !tensor->view.recorded_strides().empty()) {
        whole.strides = tensor->view.strides;
      }
      const Region rows = row_major(file.storage(tensor->storage.key), tensor->view, out_.slabs);
      bytes =
          recoded(rows, {tensor->dtype, file.big_endian, tensor->conjugate, tensor->negate}).data();
    });
    return bytes;
  }

  void write_tensor(const Entry& entry) {
    if (!entry.dtype || entry.dtype == DType::f4) refuse("its dtype is not supported");
    const Box whole = format::whole_box(entry.shape);
    const auto assembled = std::make_shared<Assembled>();
    std::set<std::pair<Shape, Shape>> seen; // ranks that save alone each write a replica
    std::vector<const Box*> boxes;
    ArrayView layout = ArrayView::dense(element_bits(*entry.dtype) / 8, entry.shape, false);
    for (const Item& item : entry.items) {
      if (!seen.emplace(item.box.start, item.box.shape).second) continue;
      boxes.push_back(&item.box);
      check_limit("the number of pieces", boxes.size(), limits::max_pieces_per_tensor);
      assembled->add(item.box, format::Overlap::between(whole, item.box, *entry.dtype).value(),
                     piece_of(entry, item, layout));
    }
    const Region bytes{assembled, 0, byte_size(*entry.dtype, entry.shape)};
    format::check_tiling(std::move(boxes), entry.shape);
    const std::string name = out_.add_tensor(entry.name, *entry.dtype, entry.shape, bytes);
    out_.tree.begin_node("tensor").string(name);
    out_.write_strides(layout);
    out_.tree.end_node();
  }

  OpenFiles& files_;
  const aio::Path& folder_;
  StateBuilder& out_;
  std::map<std::string, std::shared_ptr<SourceFile>> sources_;
  std::uint64_t gap_count_ = 0;
};

} // namespace

Contents open(OpenFiles& files, const aio::Path& folder, const Unknown& unknown) {
  Contents contents;
  parsing(folder, download_advice, [&] {
    build_state(files, contents, unknown,
                [&](StateBuilder& out) { Importer(files, folder, out).run(); });
  });
  return contents;
}

} // namespace dscheckpoint::interop::dcp
