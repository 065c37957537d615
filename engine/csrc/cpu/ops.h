// The CPU's ops: the inner loops of kernels.h, spread over a thread pool.
#pragma once
#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "thread_pool.h"

namespace moe {

// Those that this CPU can run, the fastest first.
std::vector<const Kernels*> usable_kernels();

class Cpu;

// Rows of activations in both forms that matrices take. The floats stay the caller's.
class Activations {
public:
    void assign(Cpu& cpu, const float* values, int rows, int width);
    const Input* inputs() const { return inputs_.data(); }

private:
    std::vector<Packed> packed_;
    std::vector<Input> inputs_;
};

struct CpuProduct {
    Matrix weights;
    float* out;  // [rows of x, weights.rows]
};

// As in ops/tensors.py.
struct Scoring {
    int score;
    const float *choice_bias, *scales;  // [experts], or null
};

// One caller at a time.
class Cpu {
public:
    Cpu(int threads, const std::string& instruction_set);  // empty for the fastest

    const Kernels& kernels;
    ThreadPool pool;

    // For a task of the pool: one slice of a matrix.
    void multiply(Matrix weights, const Input* inputs, int count, float* out, int stride) const;
    // Joins a head's partial results, which are `pitch` apart. Each has `dim` weighted sums, the
    // top score and the sum of weights. The sink is a score that takes weight and has no value.
    void merge_splits(const float* partial, size_t pitch, int splits, int dim, float sink,
                      float* out) const;

    // Calls body(row), on one thread unless there are enough values to be worth sharing.
    template <class Body>
    void for_rows(int rows, int width, const Body& body) {
        int each = 16384 / width + 1;
        pool.run((rows + each - 1) / each, [&](int task) {
            for (int r = task * each; r < rows && r < (task + 1) * each; r++) body(r);
        });
    }

    void linear(const float* x, int rows, const std::vector<CpuProduct>& products);
    void dequantise(Matrix weights, float* out);
    void norm(float* out, const float* x, const float* weight, const float* gate, int rows,
              int width, float epsilon);
    void activate(float* out, const float* gate, const float* up, int activation, int rows,
                  int width);
    void soft_cap(float* values, float limit, int rows, int width);
    void add(float* total, const float* x, const float* gate, float scale, int rows, int width);
    void route(int* experts, float* weights, const float* logits, int rows, int count, int used,
               const Scoring& scoring);
    // With `groups`, [rows, kept], it attends only to what the indexer chose.
    void attention(const Attention& layer, float* queries, const int* groups, int kept);
    void convolve(const Convolution& layer);
    void delta_rule(const DeltaRule& layer);

private:
    void attend_tile(const Attention& layer, const float* queries, int first_row, int rows,
                     Selection selection);

    Activations activations_;
    std::vector<float> partials_;
};

}  // namespace moe
