// The registers and a tile's descriptor, in 32-bit words. driver/engine_map.h has their meanings.
/* verilator lint_off UNUSEDPARAM */
localparam logic [5:0] R_ID = 0, R_VERSION = 1, R_MACS = 2, R_INPUT_BUFFER = 3, R_WEIGHT_BUFFER = 4;
localparam logic [5:0] R_FEATURES = 5, R_LOG = 7;
localparam logic [5:0] R_PROGRAM = 8, R_TILES = 9, R_INPUT = 10, R_OUTPUT = 11, R_HIGH = 12;
localparam logic [5:0] R_IRQ_ENABLE = 13, R_ACKNOWLEDGED = 14, R_ABORTED = 15, R_SUBMITTED = 16;
localparam logic [5:0] R_CYCLES = 24, R_COMPUTING = 25, R_LOAD_WAIT = 26, R_STORE_WAIT = 27;
localparam logic [5:0] R_BEATS_READ = 28, R_BEATS_WRITTEN = 29, R_ERROR = 30, R_DONE = 31;

localparam int D_MODE = 0, D_ZEROS = 1, D_LIMITS = 2, D_WEIGHTS = 3, D_WEIGHT_BYTES = 4;
localparam int D_INPUT = 5, D_PLACE = 6, D_RUN_BYTES = 7, D_RUNS = 8, D_RUN_STEP = 9, D_RUN_PITCH = 10;
localparam int D_LINES = 11, D_LINE_STEP = 12, D_LINE_PITCH = 13;
localparam int D_ROWS = 14, D_COLUMNS = 15, D_CHANNELS = 16, D_TAP_COLUMNS = 17, D_CHUNKS = 18, D_STEPS = 19;
localparam int D_Y_START = 20, D_Y_STEP = 21, D_Y_TAP = 22, D_Y_LIMIT = 23;
localparam int D_X_START = 24, D_X_STEP = 25, D_X_TAP = 26, D_X_LIMIT = 27;
localparam int D_OUTPUT = 28, D_OUTPUT_ROW = 29, D_OUTPUT_COLUMN = 30;
// Only in a chain.
localparam int D_AFTER_COMPUTED = 32, D_AFTER_WRITTEN = 33, D_WEIGHT_PLACE = 34, D_PARAMETER_PLACE = 35;
localparam int D_PAIR_STEP = 36, D_PAIR_SPLIT = 37, D_ADD_MULTIPLIER = 38, D_ADD_OPERAND = 39;
localparam int TILE_BEATS = 8, LINK_BEATS = 10, CHAIN_BIT = 31;

// Bits of D_MODE. M_ROUNDING and M_STRIDE have two each.
localparam int M_DEPTHWISE = 0, M_SLIDING = 1, M_UNSIGNED = 2, M_WEIGHT_HALF = 3, M_ROUNDING = 4, M_STRIDE = 6;
localparam int M_LOAD_ONLY = 8, M_THREE_ROWS = 9, M_PAIRED = 10, M_SHARED = 11, M_LARGEST = 12, M_ADD = 13;
// A group's parameters come before its weights: 16 biases, 16 multipliers, and 16 shifts of a byte each.
localparam int PARAMETER_BEATS = 9;
/* verilator lint_on UNUSEDPARAM */
