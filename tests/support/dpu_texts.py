"""A build's text files, laid out as AMD's are: alternatives in comments, banks in blocks, other kernels beside."""

CONF = """/* Board bring-up, r\u00e9vision 2.
`define B800 */
// | `define B512
// | `define B4096
`define B4096  // the largest

// `define URAM_ENABLE
`define URAM_DISABLE\x20
`ifdef URAM_ENABLE
    `define def_UBANK_IMG_N          5
    `define def_UBANK_WGT_N          17
    `define def_UBANK_BIAS           1
`elsif URAM_DISABLE
    `define def_UBANK_IMG_N          0
    `define def_UBANK_WGT_N          0
    `define def_UBANK_BIAS           0
`endif
`define DRAM_DISABLE
`ifdef DRAM_ENABLE
    `define def_DBANK_IMG_N          1
    `define def_DBANK_WGT_N          1
    `define def_DBANK_BIAS           1
`elsif DRAM_DISABLE
    `define def_DBANK_IMG_N          0
    `define def_DBANK_WGT_N          0
    `define def_DBANK_BIAS           0
`endif
`define RAM_USAGE_LOW
`define CHANNEL_AUGMENTATION_ENABLE
`define DWCV_ENABLE
`define ALU_PARALLEL_DEFAULT
`define CONV_RELU_LEAKYRELU_RELU6
`define ALU_RELU_RELU6
// `define SAVE_ARGMAX_DISABLE
`define SAVE_ARGMAX_ENABLE
`define DSP48_USAGE_HIGH
`define LOWPOWER_DISABLE
`define MPSOC
"""
LINK = """# The camera's design
[clock]
freqHz=300000000:DPUCZDX8G_1.aclk  # main
freqHz=600000000:DPUCZDX8G_1.ap_clk_2
#id=0:DPUCZDX8G_1.aclk
freqHz=300000000:resize_1.ap_clk

[connectivity]
nk=DPUCZDX8G:1
sp=DPUCZDX8G_1.M_AXI_GP0:HPC1
sp=DPUCZDX8G_1.M_AXI_HP0:HP1
sp=DPUCZDX8G_1.M_AXI_HP2:HP3
sp=resize_1.m_axi_gmem:HP0

[vivado]
prop=run.impl_1.strategy=Performance_Explore
"""
ARCH = '{\n  "target": "DPUCZDX8G_ISA1_B4096",\n  "mine": 1\n}\n'
FILES = {"dpu_conf.vh": CONF, "prj_config": LINK, "arch.json": ARCH}
